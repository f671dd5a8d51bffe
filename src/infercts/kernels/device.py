"""What Triton is building for."""

import os
from typing import Any

import triton
from packaging.version import Version


def triton_before(major: int, minor: int) -> bool:
    return Version(triton.__version__).release < (major, minor)


def active_target() -> Any:
    """None under the interpreter."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None
    return triton.runtime.driver.active.get_current_target()


def warp_size() -> int:
    """The interpreter gets AMD's, which gives it fewer programs to run."""
    return int(getattr(active_target(), "warp_size", 64))


def is_cdna() -> bool:
    return str(getattr(active_target(), "arch", "")).startswith("gfx9")
