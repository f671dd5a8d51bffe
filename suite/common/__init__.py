"""What all families share: the record of an operation, and the cases that come from it."""
