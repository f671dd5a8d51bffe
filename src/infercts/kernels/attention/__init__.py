"""Split-K paged attention."""
