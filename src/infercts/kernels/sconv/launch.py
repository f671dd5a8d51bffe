"""Checks the arguments of the two short-convolution kernels, and launches them."""

import torch
from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import (
    FLOAT_TYPES,
    INDEX_TYPES,
    Operands,
    ceil_div,
    power_of_two_above,
    require,
    require_count,
    require_runnable,
)
from infercts.kernels.sconv.conv_kernel import convolve
from infercts.kernels.sconv.metadata_kernel import fill_metadata
from infercts.protocol import SconvBatch, SconvStream

_METADATA_TOKENS = 128
_TILE_TOKENS, _TILE_CHANNELS = 8, 128


def sconv_seq_metadata(
    query_start_loc: Tensor,
    num_reqs: int,
    num_actual_tokens: int,
    seq_idx: Tensor,
    query_start: Tensor,
    num_padded_tokens: int | None = None,
) -> None:
    """Write each token's request and its first row, then zeros up to the padded count."""
    padded = num_actual_tokens if num_padded_tokens is None else num_padded_tokens
    require_count("num_reqs", num_reqs)
    require_count("num_actual_tokens", num_actual_tokens)
    require_count("num_padded_tokens", padded)
    require(
        padded >= num_actual_tokens,
        f"num_padded_tokens ({padded}) is below num_actual_tokens ({num_actual_tokens})",
    )
    require(num_reqs > 0 or num_actual_tokens == 0, "there are tokens, but num_reqs is 0")
    operands = Operands()
    for name, vector, needed in (
        ("query_start_loc", query_start_loc, num_reqs + 1),
        ("seq_idx", seq_idx, padded),
        ("query_start", query_start, padded),
    ):
        operands.check(name, vector, f"length of {name}", (torch.int32,))
        require(len(vector) >= needed, f"{name} has {len(vector)} elements, but needs {needed}")
    require_runnable(seq_idx)
    if padded == 0:
        return
    fill_metadata[(ceil_div(padded, _METADATA_TOKENS),)](
        query_start_loc, *query_start_loc.stride(),
        seq_idx, *seq_idx.stride(), query_start, *query_start.stride(),
        int(num_reqs), power_of_two_above(int(num_reqs)) // 2, int(num_actual_tokens), int(padded),
        TOKENS=_METADATA_TOKENS, **hopper.launch_options(),
    )  # fmt: skip


def sconv(
    x: Tensor, weight: Tensor, state: Tensor, out: Tensor, batch: SconvBatch, stream: SconvStream
) -> None:
    """Store x [T, C] in state [pages, H, page size, D], and convolve it by weight [C, taps]."""
    _validate(x, weight, state, out, batch, stream)
    require_runnable(x)
    tokens, channels = x.shape
    if tokens == 0:
        return
    tile_channels = min(_TILE_CHANNELS, power_of_two_above(channels))
    convolve[(ceil_div(tokens, _TILE_TOKENS) * ceil_div(channels, tile_channels),)](
        x, *x.stride(), weight, *weight.stride(), state, *state.stride(), out, *out.stride(),
        batch.positions, *batch.positions.stride(),
        batch.slot_mapping, *batch.slot_mapping.stride(),
        batch.seq_idx, *batch.seq_idx.stride(), batch.query_start, *batch.query_start.stride(),
        batch.block_table, *batch.block_table.stride(), tokens, int(stream.offset),
        ALL_CHANNELS=channels, WIDTH=int(stream.width), PAGE=state.shape[2], TAPS=weight.shape[1],
        SILU=stream.activation is not None, RESIDUAL=bool(stream.residual),
        TOKENS=_TILE_TOKENS, CHANNELS=tile_channels, **hopper.launch_options(),
    )  # fmt: skip


def _validate(
    x: Tensor, weight: Tensor, state: Tensor, out: Tensor, batch: SconvBatch, stream: SconvStream
) -> None:
    operands = Operands()
    operands.check("x", x, "tokens, channels", FLOAT_TYPES)
    operands.check("weight", weight, "channels, taps", FLOAT_TYPES)
    operands.check("state", state, "pages, heads, page size, columns", (x.dtype,))
    operands.check("out", out, "tokens, channels", (x.dtype,))
    operands.check("slot_mapping", batch.slot_mapping, "tokens", (torch.int64,))
    for name in "positions", "seq_idx", "query_start":
        operands.check(name, getattr(batch, name), "tokens", INDEX_TYPES)
    operands.check("block_table", batch.block_table, "requests, table width", INDEX_TYPES)
    require_count("the stream's offset", stream.offset)
    require_count("the stream's width", stream.width, least=1)
    require(
        stream.activation in (None, "silu"),
        f"activation must be 'silu' or None, not {stream.activation!r}",
    )
    (channels, taps), (_, heads, page_size, columns) = weight.shape, state.shape
    require(
        0 < channels == heads * stream.width,
        f"x has {channels} channels, but the state has {heads} heads of width {stream.width}",
    )
    require(
        stream.offset + stream.width <= columns,
        f"the stream ends at column {stream.offset + stream.width}, but the state has {columns}",
    )
    require(
        1 <= taps <= page_size,
        f"weight has {taps} taps, but must have from 1 to the state's page size, {page_size}",
    )
    require(
        x.numel() == 0 or out.data_ptr() != x.data_ptr(),
        "out cannot be x: later rows read x's earlier ones",
    )
