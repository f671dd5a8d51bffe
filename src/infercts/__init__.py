"""A conformance test suite for LLM inference hardware.

The names below are all that a backend needs, and `check_kernels`. Submodules are private, apart
from the operations of `infercts.backends.builtin` and the names in `infercts.memory`.
"""

from infercts.compiling import check_kernels
from infercts.protocol import (
    Activation,
    AttentionBatch,
    Experts,
    Gates,
    Gating,
    Glu,
    IndexerBatch,
    IndexerQueries,
    Keys,
    Limit,
    Norm,
    PageLayout,
    Planning,
    Quantized,
    Rotation,
    Routing,
    SconvBatch,
    SconvStream,
    Scope,
    Scoring,
    Selection,
    SlotBatch,
    Unsupported,
)

__all__ = [
    "Activation",
    "AttentionBatch",
    "Experts",
    "Gates",
    "Gating",
    "Glu",
    "IndexerBatch",
    "IndexerQueries",
    "Keys",
    "Limit",
    "Norm",
    "PageLayout",
    "Planning",
    "Quantized",
    "Rotation",
    "Routing",
    "SconvBatch",
    "SconvStream",
    "Scope",
    "Scoring",
    "Selection",
    "SlotBatch",
    "Unsupported",
    "check_kernels",
]
