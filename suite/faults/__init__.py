"""Measures what the suite catches. docs/faults.md is the manual.

`trial` and `fault` do not import infercts at the top, since each trial imports a faulty copy of it.
"""
