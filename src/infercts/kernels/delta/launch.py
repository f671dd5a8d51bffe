"""Chooses the kernels and tiles of a step, and launches them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import ceil_div, power_of_two_above, require, require_runnable
from infercts.kernels.delta.chunk_kernel import FACTORS, MATRICES, prepare_chunks
from infercts.kernels.delta.conv_kernel import convolve_and_shift
from infercts.kernels.delta.recurrent_kernel import recur
from infercts.kernels.delta.scan_kernel import scan_chunks
from infercts.kernels.delta.tiles_kernel import tile_count
from infercts.kernels.delta.validate import check_convolution, check_rule
from infercts.kernels.device import active_target, is_cdna
from infercts.protocol import Allocator, Gates, Planning, SlotBatch

CHUNK = 64
_LEAST_DOT = _ALIGNMENT = 16
_LARGEST_CHUNKED_KEY = 128
_RESIDENT_WARPS = 2048  # roughly, on a whole card
_WARP_LOAD = 512  # bytes
_CONV_TOKENS, _CONV_CHANNELS = 16, 256


class Scratch(NamedTuple):
    """What the first kernel of a prefill leaves for the second."""

    matrices: Tensor
    factors: Tensor


def _records(v: Tensor, batch: SlotBatch) -> int:
    return tile_count(len(v), len(batch.slots), CHUNK) * v.shape[1]


def _scratch(allocate: Allocator, records: int) -> Scratch:
    return Scratch(
        allocate((records, MATRICES.value, CHUNK, CHUNK), torch.bfloat16),
        allocate((records, FACTORS.value, CHUNK), torch.float32),
    )


def plan_delta(v: Tensor, batch: SlotBatch, planning: Planning) -> Scratch | None:
    """Only a prefill needs scratch. All layers of a step can share it."""
    return None if batch.has_state is None else _scratch(planning.workspace, _records(v, batch))


def _strided(*tensors: Tensor | None) -> list[Any]:
    """Each tensor and then its strides. None stands for a vector that the step does not have."""
    return [it for x in tensors for it in ((None, 0) if x is None else (x, *x.stride()))]


def _by_rows(*tensors: Tensor) -> list[Any]:
    """The same without the last stride, which is 1."""
    return [it for x in tensors for it in (x, *x.stride()[:-1])]


def _suits_chunks(keys: int, *tensors: Tensor) -> bool:
    """Whether a chunk's keys can be loaded ahead: few enough, and in rows of whole vectors.

    For other tensors, Triton 3.6's builds of the chunked kernels fault on Hopper.
    """
    return keys <= _LARGEST_CHUNKED_KEY and all(
        x.stride(-1) == 1
        and not any(n % _ALIGNMENT for n in (x.data_ptr(), x.shape[-1], *x.stride()[:-1]))
        for x in tensors
    )


def _recurrent_tiles(keys: int, v: Tensor, state: Tensor, batch: SlotBatch) -> dict[str, int]:
    """Each warp has rows of its own, so that no sum goes through shared memory."""
    if active_target() is None:  # the interpreter pays by the program
        rows = min(128, power_of_two_above(v.shape[2]))
        return {"ROWS": rows, "LANES": 1, "TOKENS": 2, "first_wave": 0}
    size = state.element_size()
    if batch.has_state is not None:  # with more, keys of 256 spill
        warps, elements, tokens = 1, 2048 // size, 4
    elif batch.accepted is None:  # a program needs 4 KiB of state to keep an H200's memory busy
        warps, elements, tokens = 4 // size, 1024, 2
    else:  # a verify step is bound by instructions, and more rows share a token's norms and gates
        warps, elements, tokens = 2, 1024, 2
    return {
        "ROWS": warps * elements // keys, "LANES": warps * max(1, _WARP_LOAD // (keys * size)),
        "TOKENS": tokens, "num_warps": warps, "first_wave": _RESIDENT_WARPS // warps,
    }  # fmt: skip


def _scan_tiles(value_dim: int) -> dict[str, int]:
    if active_target() is None:
        return {"ROWS": min(128, power_of_two_above(value_dim)), "STAGES": 1}
    return {"ROWS": 32, "STAGES": 1 if is_cdna() else 3 if hopper.is_active() else 2}


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor, out: Tensor,
    batch: SlotBatch, gates: Gates, scratch: Scratch | None = None,
) -> None:  # fmt: skip
    """A prefill allocates its scratch, unless it is given that of `plan_delta`."""
    check_rule(q, k, v, a, b, state, out, batch, gates)
    require_runnable(q)
    (tokens, heads, value_dim), key_dim, requests = v.shape, q.shape[2], len(batch.slots)
    if tokens == 0 or requests == 0:
        return
    keys, scale = max(_LEAST_DOT, power_of_two_above(key_dim)), float(gates.scale)
    sizes = {"heads": heads, "group": heads // q.shape[1], "KEY_DIM": key_dim, "KEYS": keys}
    per_head, starts = (gates.a_log, gates.dt_bias), batch.query_start_loc
    if batch.has_state is None or not _suits_chunks(keys, q, k, v, state, out):
        tiles = _recurrent_tiles(keys, v, state, batch)
        recur[(requests * heads * ceil_div(value_dim, tiles["ROWS"]),)](
            *_strided(q, k, v, a, b, state, out, *per_head, starts, batch.slots),
            *_strided(batch.has_state, batch.accepted), scale,
            tokens=tokens, states=len(state), columns=batch.slots.shape[1],
            **sizes, VALUE_DIM=value_dim, **tiles, **hopper.launch_options(),
        )  # fmt: skip
        return
    records = _records(v, batch)
    if scratch is None:
        scratch = _scratch(lambda shape, dtype: q.new_empty(shape, dtype=dtype), records)
    require(
        len(scratch.matrices) >= records,
        "the plan is for a smaller step: one with fewer tokens, requests or heads",
    )
    prepare_chunks[(records,)](
        *_by_rows(q, k), *_strided(a, b, *per_head, starts), *scratch, scale, requests,
        **sizes, TOKENS=CHUNK, **hopper.launch_options(),
    )  # fmt: skip
    tiles = _scan_tiles(value_dim)
    scan_chunks[(requests * heads * ceil_div(value_dim, tiles["ROWS"]),)](
        *_by_rows(q, k, v, state, out), *_strided(starts, batch.slots[:, 0], batch.has_state),
        *scratch, **sizes, VALUE_DIM=value_dim, TOKENS=CHUNK, **tiles,
        **hopper.launch_options(),
    )  # fmt: skip


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, out: Tensor,
    batch: SlotBatch, activation: str | None,
) -> None:  # fmt: skip
    check_convolution(x, weight, bias, state, out, batch, activation)
    require_runnable(x)
    (channels, taps), requests = weight.shape, len(batch.slots)
    if x.numel() == 0 or requests == 0:
        return
    if batch.has_state is None:
        least = 1 if batch.accepted is None else 4  # so that few drafts share one build
        tiles, tokens = requests, power_of_two_above(max(batch.max_query_len, least))
        columns = taps - 2 + tokens
    else:
        tiles, tokens, columns = tile_count(len(x), requests, _CONV_TOKENS), _CONV_TOKENS, taps - 1
    convolve_and_shift[(tiles * ceil_div(channels, _CONV_CHANNELS),)](
        *_strided(x, weight, bias, state, out, batch.query_start_loc, batch.slots[:, 0]),
        *_strided(batch.has_state, batch.accepted), requests, channels,
        TAPS=taps, SILU=activation is not None, TOKENS=tokens, CHANNELS=_CONV_CHANNELS,
        COLUMNS=power_of_two_above(columns), CDNA=is_cdna(), **hopper.launch_options(),
    )  # fmt: skip
