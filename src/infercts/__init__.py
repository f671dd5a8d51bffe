"""A conformance test suite for LLM inference hardware.

The names below are all that a backend needs. Submodules are private, apart from the operations
of `infercts.backends.builtin`.
"""

from infercts.protocol import (
    AttentionBatch,
    IndexerBatch,
    IndexerQueries,
    PageLayout,
    Planning,
    SconvBatch,
    SconvStream,
    Scope,
    Scoring,
    Selection,
    Unsupported,
)

__all__ = [
    "AttentionBatch",
    "IndexerBatch",
    "IndexerQueries",
    "PageLayout",
    "Planning",
    "SconvBatch",
    "SconvStream",
    "Scope",
    "Scoring",
    "Selection",
    "Unsupported",
]
