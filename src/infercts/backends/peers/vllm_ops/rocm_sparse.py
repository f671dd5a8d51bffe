"""The Triton sparse decode with which vLLM serves DeepSeek V4 on gfx950.

On an NVIDIA card the same kernels are built for that card, which takes three changes for the length
of a call: vLLM is told that it is on gfx950, a launch option of AMD's compiler is dropped, and
Triton 3.6 is given the `tl.cat` of later releases.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor

from infercts.backends.peers.latent import in_workspace
from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.protocol import Keys, Planning, Scope, Scoring
from infercts.protocol.latent import PACKINGS, ROTARY_SIZE

_MODULE = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
_DECODE = f"{_MODULE}.rocm_sparse_attn_decode"
_RAGGED = f"{_MODULE}.build_ragged_indices_from_dense"
_KERNEL = "_sparse_attn_decode_gfx950_partial_kernel"
_V4 = PACKINGS["v4"]


class _WithoutWaves:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: Any) -> Any:
        return lambda *args, waves_per_eu, **named: self._kernel[grid](*args, **named)


@contextmanager
def _as_on_gfx950() -> Iterator[None]:
    module = sys.modules[_MODULE]
    if module._ON_GFX950:
        yield
        return
    from infercts.backends.peers.vllm_ops.cat_kernel import cat_with_dim  # it imports Triton

    changes: dict[str, Any] = {"_ON_GFX950": True, _KERNEL: _WithoutWaves(getattr(module, _KERNEL))}
    with patch.multiple(module, **changes), cat_with_dim():
        yield


def plan_sparse(
    q: Tensor, sources: Sequence[Keys], scoring: Scoring, planning: Planning
) -> list[list[Tensor]]:
    """vLLM makes each source's lists ragged once a step."""
    return [in_workspace(planning, *entry(_RAGGED)(x.slots, x.lengths)) for x in sources]


def sparse_attention(
    q: Tensor,
    sources: Sequence[Keys],
    out: Tensor,
    lse: None,
    scoring: Scoring,
    step: list[list[Tensor]],
) -> None:
    window, chosen = sources[0], sources[-1]
    lists = *step[0], *(step[1] if step[1:] else (None, None))
    with _as_on_gfx950():
        entry(_DECODE)(
            q, chosen.cache, window.cache, len(sources) == 1, chosen.slots, chosen.lengths,
            window.slots, window.lengths, *lists, scoring.sinks,
            scoring.scale, _V4.key_size, _V4.quantized, ROTARY_SIZE, out,
        )  # fmt: skip


ADAPTER = Adapter(
    sparse_attention,
    (_DECODE, _RAGGED),
    Scope(formats=("v4",), without=("fp8-cache", "any-scales", "lse", "odd-strides")),
    plan_sparse,
    requires=Requirement((_MODULE,), "vLLM 0.35.0 or later"),
)
