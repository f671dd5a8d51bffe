"""`infercts history`: many nights' results on one page."""
