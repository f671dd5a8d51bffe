"""aiter's Triton kernels for the gated delta rule and its convolution."""

from typing import Any

from torch import Tensor

from infercts.backends.peers.delta import (
    chunk_inputs,
    on_gathered_states,
    one_row,
    padded_by_minus_1,
    row_slots,
)
from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.protocol import Gates, Limit, Scope, SlotBatch

_RULES, _CONV = "aiter.ops.triton.gated_delta_net", "aiter.ops.triton.conv.causal_conv1d"
_RECURRENT = f"{_RULES}.fused_rearrange_sigmoid_gdr.fused_rearrange_sigmoid_gated_delta_rule"
_PREFILL = f"{_RULES}.gated_delta_rule.chunk_gated_delta_rule_opt_vk"
_CONV_UPDATE, _CONV_PREFILL = f"{_CONV}.causal_conv1d_update", f"{_CONV}.causal_conv1d_fn"
_RELEASE = "aiter's commit e4048607 or a later one"


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor, out: Tensor,
    batch: SlotBatch, gates: Gates,
) -> Any:  # fmt: skip
    if not len(q):
        return None
    if batch.has_state is None:
        return entry(_RECURRENT)(
            gates.a_log, a, b, gates.dt_bias, one_row(q, k, v), k[0].numel(), v[0].numel(),
            k.shape[2], v.shape[2], scale=gates.scale, initial_state=state,
            cu_seqlens=batch.query_start_loc, ssm_state_indices=padded_by_minus_1(batch.slots),
            num_accepted_tokens=batch.accepted, use_qk_l2norm_in_kernel=True,
        )[0][0]  # fmt: skip

    def prefill(first: Tensor) -> tuple[Tensor, Tensor]:
        unit_q, unit_k, gate, beta = (x[None] for x in chunk_inputs(q, k, a, b, gates))
        result, last = entry(_PREFILL)(
            unit_q, unit_k, v.contiguous()[None], g=gate, beta=beta, scale=gates.scale,
            initial_state=first.float(), output_final_state=True,
            cu_seqlens=batch.query_start_loc.clone(),  # it caches its tables by tensor
        )  # fmt: skip
        return result[0], last

    return on_gathered_states(state, batch, prefill)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, out: Tensor,
    batch: SlotBatch, activation: str | None,
) -> Any:  # fmt: skip
    if not len(x):
        return None
    if batch.has_state is None:  # it works in place
        slots = padded_by_minus_1(row_slots(batch, len(x)))
        return entry(_CONV_UPDATE)(x.clone(), state, weight, bias, activation, None, slots)
    starts, slots = batch.query_start_loc, padded_by_minus_1(batch.slots[:, 0])
    lengths = starts.diff().tolist()
    arguments = x.T, weight, bias, state, starts, lengths, slots, batch.has_state, activation
    return entry(_CONV_PREFILL)(*arguments).T


# Both prefills read their lengths on the host, and its chunk tables pass over an empty request.
RULE = Adapter(
    delta_rule,
    (_RECURRENT, _PREFILL),
    Scope(without=("odd-strides", "graph", "empty-requests")),
    requires=Requirement((_RECURRENT.rpartition(".")[0],), _RELEASE),
)
# Its verify step takes only requests of one length.
CONVOLUTION = Adapter(
    causal_conv,
    (_CONV_UPDATE, _CONV_PREFILL),
    Scope(
        sizes={"taps": Limit(least=2, most=4)},
        without=("odd-strides", "graph", "verify"),
        roundings=("16-bit-products",),
    ),
    requires=Requirement((_CONV,), _RELEASE),
)
