"""Float64 oracles and their error bounds. docs/tolerances.md argues each term."""
