"""Measures what the suite catches. docs/faults.md is the manual.

Nothing here imports infercts at the top, since each trial imports a faulty copy of it.
"""
