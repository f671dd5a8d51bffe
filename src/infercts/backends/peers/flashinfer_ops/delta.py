"""FlashInfer's kernels for the gated delta rule, which are written in the CuTe DSL."""

from typing import Any

from torch import Tensor

from infercts.backends.peers.delta import (
    chunk_inputs,
    on_gathered_states,
    padded_by_minus_1,
    row_slots,
)
from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.protocol import Gates, Scope, SlotBatch

_DECODE = "flashinfer.gdn_decode.gated_delta_rule_decode_pretranspose"
_PREFILL = "flashinfer.gdn_prefill.chunk_gated_delta_rule"


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor, out: Tensor,
    batch: SlotBatch, gates: Gates,
) -> Any:  # fmt: skip
    if not len(q):
        return None
    if batch.has_state is None:
        q, k, v, a, b = (x.contiguous()[:, None] for x in (q, k, v, a, b))
        return entry(_DECODE)(
            q, k, v, None, gates.a_log, a, gates.dt_bias, b, gates.scale, initial_state=state,
            initial_state_indices=padded_by_minus_1(row_slots(batch, len(q))),
        )[0][:, 0]  # fmt: skip

    def prefill(first: Tensor) -> Any:
        unit_q, unit_k, gate, beta = chunk_inputs(q, k, a, b, gates)
        return entry(_PREFILL)(
            unit_q, unit_k, v.contiguous(), gate.exp(), beta, gates.scale, first, True,
            batch.query_start_loc, backend="flashinfer",
        )  # fmt: skip

    return on_gathered_states(state, batch, prefill)


# Its verify step takes only requests of one length, and with a 16-bit state padding writes slot 0.
RULE = Adapter(
    delta_rule,
    (_DECODE, _PREFILL),
    Scope(head_sizes=(128,), without=("odd-strides", "graph", "verify", "16-bit-state")),
    requires=Requirement(("cutlass",), "nvidia-cutlass-dsl"),
)
