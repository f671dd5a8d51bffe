"""Imports a library without pytest's help."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_assertion_rewriting() -> Iterator[None]:
    """pytest rewrites all of a package that has a plugin, in every worker that finds no cache."""
    finders = list(sys.meta_path)
    hooks = [finder for finder in finders if type(finder).__module__.startswith("_pytest.")]
    sys.meta_path[:] = [finder for finder in finders if finder not in hooks]
    try:
        yield
    finally:
        sys.meta_path[:0] = hooks
