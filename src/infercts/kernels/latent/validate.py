"""What the latent family requires of its arguments."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from infercts.errors import InputError, unknown
from infercts.kernels.arguments import FLOAT_TYPES, HALF_TYPES, Operands, require, require_count
from infercts.protocol import AttentionBatch, Keys, Scoring
from infercts.protocol.latent import PACKINGS, ROTARY_SIZE, VALUE_SIZE

_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_KEY_SIZES = (VALUE_SIZE + ROTARY_SIZE, VALUE_SIZE)
_FP32, _INT32 = (torch.float32,), (torch.int32,)
_WIDEST_MERGE = 4096
_MOST_PAIRS = 2**34  # of a token and a key: the dense kernel counts their tiles in 32 bits


def check_dense(q: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring) -> Operands:
    operands = _check_queries(q, scoring)
    _check_plain(operands, "cache", cache, q)
    require(isinstance(batch, AttentionBatch), "batch must be an infercts.AttentionBatch")
    operands.check("seq_lens", batch.seq_lens, "requests", _INT32)
    operands.check("block_table", batch.block_table, "requests, table width", _INT32)
    operands.check("query_start_loc", batch.query_start_loc, "requests + 1", _INT32)
    needed, starts = len(batch.seq_lens) + 1, len(batch.query_start_loc)
    require(starts == needed, f"query_start_loc must have {needed} elements, not {starts}")
    require_count("max_query_len", batch.max_query_len)
    require_count("max_seq_len", batch.max_seq_len)
    require(
        len(q) * batch.max_seq_len <= _MOST_PAIRS,
        f"{len(q)} tokens times {batch.max_seq_len} keys are more than 2^34; split the step",
    )
    if scoring.window is not None:
        require_count("window", scoring.window, least=1)
    softcap = scoring.softcap
    is_valid = softcap is None or (isinstance(softcap, Real) and 0 < softcap < math.inf)
    require(is_valid, f"softcap must be a positive number or None, not {softcap!r}")
    return operands


def check_sparse(q: Tensor, sources: Sequence[Keys], scoring: Scoring) -> Operands:
    operands = _check_queries(q, scoring)
    is_listed = isinstance(sources, Sequence) and len(sources) in (1, 2)
    is_listed = is_listed and all(isinstance(source, Keys) for source in sources)
    require(is_listed, "sources must be a list of one or two infercts.Keys")
    require(
        scoring.window is None and scoring.softcap is None,
        "sparse attention takes no window or softcap; give a window as a list of slots",
    )
    for number, source in enumerate(sources):
        name = f"sources[{number}]"
        if source.format == "plain":
            _check_plain(operands, f"{name}.cache", source.cache, q)
        elif source.format in PACKINGS:
            _check_packed(operands, f"{name}.cache", source, q)
            require(scoring.k_descale is None, f"the format {source.format} takes no k_descale")
        else:
            raise InputError(unknown("format", str(source.format), ["plain", *PACKINGS]))
        operands.check(f"{name}.slots", source.slots, f"tokens, k of {name}", _INT32)
        operands.check(f"{name}.lengths", source.lengths, "tokens", _INT32)
    first, last = ((source.format, source.cache.dtype) for source in (sources[0], sources[-1]))
    require(first == last, f"both sources must have one format and dtype, not {first} and {last}")
    return operands


def check_results(
    operands: Operands, q: Tensor, out: Tensor, lse: Tensor | None, scoring: Scoring
) -> None:
    operands.check("out", out, "tokens, heads, value size", (q.dtype,))
    require(out.shape[2] == VALUE_SIZE, f"out must have {VALUE_SIZE} columns, not {out.shape[2]}")
    if lse is not None:
        operands.check("lse", lse, "tokens, heads", _FP32)
        require(scoring.sinks is None, "lse is not defined with sinks; pass None for one of them")


def check_merge(
    a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    operands = Operands()
    operands.check("a", a, "tokens, heads, head size", FLOAT_TYPES)
    for name, part in ("b", b), ("out", out):
        operands.check(name, part, "tokens, heads, head size", (a.dtype,))
    for name, logs in ("a_lse", a_lse), ("b_lse", b_lse), ("lse", a_lse if lse is None else lse):
        operands.check(name, logs, "tokens, heads", _FP32)
    size = a.shape[2]
    require(0 < size <= _WIDEST_MERGE, f"the head size must be 1 to {_WIDEST_MERGE}, not {size}")


def _check_queries(q: Tensor, scoring: Scoring) -> Operands:
    operands = Operands()
    operands.check("q", q, "tokens, heads, key size", HALF_TYPES)
    require(q.shape[1] > 0, "q has no heads")
    require(q.shape[2] in _KEY_SIZES, f"q must have 576 or 512 columns, not {q.shape[2]}")
    require(isinstance(scoring, Scoring), "scoring must be an infercts.Scoring")
    scale, descale = scoring.scale, scoring.k_descale
    is_finite = isinstance(scale, Real) and math.isfinite(scale)
    require(is_finite, f"scale must be a finite number, not {scale!r}")
    if scoring.sinks is not None:
        operands.check("sinks", scoring.sinks, "heads", _FP32)
    if descale is not None:
        is_scalar = isinstance(descale, Tensor) and descale.numel() == 1
        require(is_scalar, "k_descale must be a tensor of one element, or None")
        operands.check("k_descale", descale.view(1), "one", _FP32)
    require(
        scoring.chunk is None and scoring.q_descale is None,
        "latent attention takes no chunk and no q_descale",
    )
    require(
        scoring.v_descale is None or scoring.v_descale is descale,
        "a key is its own value, so v_descale must be None or k_descale itself",
    )
    return operands


def _check_plain(operands: Operands, name: str, cache: Tensor, q: Tensor) -> None:
    dims = f"pages of {name}, page size of {name}, key size"
    operands.check(name, cache, dims, (q.dtype, *_FP8_TYPES))
    require(cache.shape[1] > 0, f"{name} has pages of no entries")


def _check_packed(operands: Operands, name: str, source: Keys, q: Tensor) -> None:
    cache, format, packing = source.cache, source.format, PACKINGS[source.format]
    operands.check(
        name, cache, f"pages of {name}, page size of {name}, bytes a key", (torch.uint8,)
    )
    require(
        cache.shape[1] > 0 and cache.shape[2] == packing.key_bytes,
        f"{name} must be [pages, entries, {packing.key_bytes}] in the format {format}, "
        f"not {list(cache.shape)}",
    )
    require(
        q.dtype == torch.bfloat16 and q.shape[2] == packing.key_size,
        f"the format {format} needs a bf16 q of {packing.key_size} columns, "
        f"not {q.dtype} with {q.shape[2]}",
    )
    is_dense = cache.stride(2) == 1 and (cache.stride(1) == cache.shape[2] or cache.shape[1] == 1)
    require(
        is_dense and cache.stride(0) % 4 == cache.data_ptr() % 4 == 0,
        f"each page of {name} must be contiguous, and begin at a multiple of 4 bytes",
    )
