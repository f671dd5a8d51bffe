"""vLLM's Triton kernels for the gated delta rule, which include FLA's, and its convolution."""

import functools
import os
from typing import Any

import torch
from torch import Tensor

from infercts.backends.peers.delta import on_gathered_states, one_row, row_slots
from infercts.backends.peers.library import Adapter, entry
from infercts.protocol import Gates, Limit, Planning, Scope, SlotBatch

TUNING_SWITCH = "INFERCTS_TUNE_FLA"
_FLA = "vllm.third_party.flash_linear_attention.ops"
_DECODE = f"{_FLA}.fused_recurrent_gated_delta_rule_packed_decode"
_VERIFY = f"{_FLA}.fused_sigmoid_gating_delta_rule_update"
_PREPARE, _PREFILL = f"{_FLA}.fused_post_conv_prep", f"{_FLA}.chunk_gated_delta_rule"
_CONV_UPDATE = "vllm.model_executor.layers.mamba.ops.causal_conv1d.causal_conv1d_update"
_CONV_PREFILL = "vllm.model_executor.layers.mamba.ops.causal_conv1d.causal_conv1d_fn"
_CHUNK = 64
# The tiles, warps and stages that its autotuner chose for 8,192 tokens on an H200.
_SETTINGS = {
    "cumsum.chunk_local_cumsum_scalar_kernel": (2, 3),
    "chunk_scaled_dot_kkt.chunk_scaled_dot_kkt_fwd_kernel": (64, 2, 3),
    "solve_tril.merge_16x16_to_64x64_inverse_kernel": (2, 2),
    "wy_fast.recompute_w_u_fwd_kernel": (4, 3),
    "chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64": (32, 4, 4),
    "chunk_o.chunk_fwd_kernel_o": (64, 128, 4, 3),
}


@functools.cache
def _narrow_the_tuning() -> None:
    """It would build 88 settings for each count of heads. Other cards get its first."""
    for name, chosen in {} if os.environ.get(TUNING_SWITCH) else _SETTINGS.items():
        kernel = entry(f"{_FLA}.{name}")
        tuner = kernel if hasattr(kernel, "configs") else kernel.fn
        settings = {(*c.kwargs.values(), c.num_warps, c.num_stages): c for c in tuner.configs}
        is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
        tuner.configs = [settings.get(chosen if is_hopper else (), tuner.configs[0])]


def _chunks(batch: SlotBatch, tokens: int) -> list[Tensor]:
    """Each chunk's request and number; and each request's first chunk.

    For a graph, the list has room for any step of this size. The rest lie behind the first request.
    """
    counts = -(-batch.query_start_loc.cpu().diff() // _CHUNK)
    chunks = [(request, n) for request, count in enumerate(counts.tolist()) for n in range(count)]
    most = (tokens + (_CHUNK - 1) * len(counts)) // _CHUNK
    most = min(most, len(counts) * -(-batch.max_query_len // _CHUNK))
    chunks += [(0, int(counts[0]))] * (most - len(chunks))
    return [torch.tensor(chunks).int(), torch.nn.functional.pad(counts, (1, 0)).cumsum(0)]


def _tables(batch: SlotBatch, tokens: int) -> list[Tensor]:
    if batch.has_state is not None:
        return _chunks(batch, tokens)
    return [row_slots(batch, tokens)] if batch.accepted is None else []


def plan_delta(v: Tensor, batch: SlotBatch, planning: Planning) -> list[Tensor]:
    return [planning.workspace(x.shape, x.dtype).copy_(x) for x in _tables(batch, len(v))]


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor, out: Tensor,
    batch: SlotBatch, gates: Gates, plan: list[Tensor],
) -> Any:  # fmt: skip
    if not len(q):
        return None
    per_head, starts = (gates.a_log, gates.dt_bias), batch.query_start_loc
    if batch.accepted is not None:
        return entry(_VERIFY)(
            gates.a_log, a, b, gates.dt_bias, q[None], k[None], v[None], scale=gates.scale,
            initial_state=state, cu_seqlens=starts, ssm_state_indices=batch.slots,
            num_accepted_tokens=batch.accepted, use_qk_l2norm_in_kernel=True,
        )[0][0]  # fmt: skip
    if batch.has_state is None:
        result = v.new_empty(len(v), 1, *v.shape[1:])
        entry(_DECODE)(one_row(q, k, v), a, b, *per_head, gates.scale, state, result, *plan, True)
        return result[:, 0]

    def prefill(first: Tensor) -> tuple[Tensor, Tensor]:
        _narrow_the_tuning()
        prepared = entry(_PREPARE)(one_row(q, k, v), a, b, *per_head, *k.shape[1:], v.shape[2])
        inputs = (x[None] for x in prepared)
        result, last = entry(_PREFILL)(*inputs, gates.scale, first, True, starts, *plan)
        return result[0], last

    return on_gathered_states(state, batch, prefill)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, out: Tensor,
    batch: SlotBatch, activation: str | None,
) -> Any:  # fmt: skip
    starts, slots = batch.query_start_loc, batch.slots[:, 0]
    if batch.has_state is not None:
        arguments = x.T, weight, bias, state, starts, slots, batch.has_state, activation
        return entry(_CONV_PREFILL)(*arguments).T if len(x) else None
    entry(_CONV_UPDATE)(
        x, state, weight, bias, activation, slots, batch.accepted, starts, batch.max_query_len,
        out=out,
    )  # fmt: skip
    return None


# They take no stride within a state of the rule, nor for the index vectors.
RULE = Adapter(
    delta_rule,
    (_DECODE, _VERIFY, _PREPARE, _PREFILL),
    Scope(without=("odd-strides",)),
    planner=plan_delta,
)
# A prefill reads its lengths on the host.
CONVOLUTION = Adapter(
    causal_conv,
    (_CONV_UPDATE, _CONV_PREFILL),
    Scope(
        sizes={"taps": Limit(least=2, most=7)},
        without=("odd-strides", "graph"),
        roundings=("16-bit-products",),
    ),
)
