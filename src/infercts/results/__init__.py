"""What a run found: its records, the verdict that follows from them, and their files."""
