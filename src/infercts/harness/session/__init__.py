"""The pytest session: its options, its selection and its record."""
