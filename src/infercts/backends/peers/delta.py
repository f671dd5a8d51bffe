"""What an engine does around the libraries' kernels for the gated delta rule."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from infercts.protocol import Gates, SlotBatch


def one_row(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All three side by side, as the convolution leaves them. It is no copy if they lie so."""
    parts = [x.flatten(1) for x in (q, k, v)]
    widths = [x.shape[1] for x in parts]
    storage, first = q.untyped_storage().data_ptr(), q.storage_offset()
    layouts = [(x.untyped_storage().data_ptr(), x.storage_offset(), x.stride()) for x in parts]
    if layouts == [(storage, first + sum(widths[:n]), (q.stride(0), 1)) for n in range(3)]:
        return q.as_strided((len(q), sum(widths)), (q.stride(0), 1))
    return torch.cat(parts, 1)


def row_slots(batch: SlotBatch, rows: int) -> Tensor:
    """For a decode kernel that takes a slot for each row. A row of no request gets slot 0."""
    row = torch.arange(rows, dtype=torch.int32, device=batch.slots.device)
    request = torch.searchsorted(batch.query_start_loc[1:].contiguous(), row, right=True)
    return torch.nn.functional.pad(batch.slots[:, 0], (0, 1))[request]


def padded_by_minus_1(slots: Tensor) -> Tensor:
    """aiter and FlashInfer take slot 0 for a real one."""
    return slots.masked_fill(slots == 0, -1)


def chunk_inputs(q: Tensor, k: Tensor, a: Tensor, b: Tensor, gates: Gates) -> list[Tensor]:
    """q and k of unit length, the logarithm of the decay, and beta."""
    units = [x * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6) for x in (q, k)]
    gate = -gates.a_log.exp() * softplus(a.float() + gates.dt_bias)
    return [x.contiguous() for x in (*(x.to(q.dtype) for x in units), gate, b.float().sigmoid())]


def on_gathered_states(
    state: Tensor, batch: SlotBatch, prefill: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """`prefill` takes each request's first state, and returns the output and the last states."""
    assert batch.has_state is not None
    slots = batch.slots[:, 0].long()
    first = state[slots]
    out, last = prefill(first.where(batch.has_state[:, None, None, None], 0))
    is_real = (slots > 0) & (batch.query_start_loc.diff() > 0)
    state[slots] = last.to(state.dtype).where(is_real[:, None, None, None], first)
    return out
