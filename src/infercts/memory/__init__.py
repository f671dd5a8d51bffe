"""What llama.cpp allocates, and launches that fit. This package imports neither torch nor Triton.

The names below are public, with the attributes that docs/memory-python.md lists. Submodules
are private.
"""

from infercts.memory.catalog import HardwareBudget, catalog_by_id
from infercts.memory.planning.profile import footprint_bytes, launch_args, posture_profile
from infercts.memory.planning.serve import compute_serve_profiles

__all__ = [
    "HardwareBudget",
    "catalog_by_id",
    "compute_serve_profiles",
    "footprint_bytes",
    "launch_args",
    "posture_profile",
]
