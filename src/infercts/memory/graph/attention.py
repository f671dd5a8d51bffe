"""Attention's nodes: plain, gated or latent, with or without flash attention."""

from collections.abc import Callable
from typing import NamedTuple

from infercts.memory.architectures import BIASED_SCORES
from infercts.memory.context import CELL_STEP, cache_bytes, has_flash_kernel, value_row
from infercts.memory.graph.nodes import Tensor
from infercts.memory.graph.step import LONG_INDEX, Step
from infercts.memory.launch import HOST
from infercts.memory.units import FLOAT, is_quantized, round_up

HALF = 2
_ROTATION = 64  # quantized caches are rotated in blocks of at least this many elements
_WITHOUT_ROPE = ("granitehybrid", "nemotron_h", "nemotron_h_moe", "bert", "jina-bert-v2")
MaskMaker = Callable[[], Tensor]


class Keys(NamedTuple):
    """What attention reads."""

    k: Tensor
    v: Tensor
    cells: int  # of each stream
    kinds: tuple[str, str]


def attention(step: Step, x: Tensor, mask: MaskMaker | None = None) -> Tensor:
    """`mask` makes one in place of the causal mask, where an indexer has chosen the keys."""
    if "attn_k_b" in step.weights and step.shape.latent:
        return step.linear("attn_output", _gated(step, _latent(step, x, mask), x))
    layer, keys = step.layer, None
    fused = step.linear("attn_qkv", x) if "attn_qkv" in step.weights else None
    q_size = step.floats(layer.heads * layer.key)
    projected = fused or _projected(step, "attn_q", x, q_size)
    q = _positioned(step, "attn_q_norm", projected.view(), q_size, layer.heads)
    q = rotated(step, q, "k")
    if layer.cached:
        store_keys(step, *_key_and_value(step, x, fused))
    elif not step.shape.has_cache:
        keys = _uncached(step, *_key_and_value(step, x, fused))
    out = rotated(step, attend(step, q, mask, keys).view(), "v")
    if not fused and projected.size == 2 * q_size:  # the projection holds a gate as well
        out = step.elementwise(out, step.elementwise(step.op(q_size, projected.view())))
    else:
        out = _gated(step, out, x)
    return step.linear("attn_output", out) if "attn_output" in step.weights else out


def _gated(step: Step, out: Tensor, x: Tensor) -> Tensor:
    if "attn_gate" not in step.weights or step.layer.recurrent:
        return out
    return step.elementwise(out, step.elementwise(step.linear("attn_gate", x)))


def _key_and_value(step: Step, x: Tensor, fused: Tensor | None) -> tuple[Tensor, Tensor]:
    layer, is_gemma4 = step.layer, step.shape.architecture == "gemma4"
    k_size, v_size = (step.floats(layer.kv_heads * size) for size in (layer.key, layer.value))

    def key() -> tuple[Tensor, Tensor]:
        raw = fused or _projected(step, "attn_k", x, k_size)
        k = _positioned(step, "attn_k_norm", raw.view(k_size), k_size, layer.kv_heads)
        return rotated(step, k, "k"), raw

    def value(raw: Tensor | None) -> Tensor:
        v = (raw or _projected(step, "attn_v", x, v_size)).view()
        return rotated(step, step.bare_norm(v, v_size) if is_gemma4 else v, "v", v_size)

    if step.shape.has_cache and not any(other.windowed for other in step.shape.layer_kinds):
        v = value(fused)
        return key()[0], v
    k, raw_key = key()
    return k, value(raw_key if is_gemma4 and "attn_v" not in step.weights else fused)


def _uncached(step: Step, k: Tensor, v: Tensor) -> Keys:
    """The microbatch's own keys and values, padded as a cache would be."""
    layer, cells = step.layer, _keys(step)
    k_size, v_size = (FLOAT * cells * layer.kv_heads * size for size in (layer.key, layer.value))
    if step.context.flash_attention:
        k, v = (step.op(size // 2, step.op(size, x)) for x, size in ((k, k_size), (v, v_size)))
    else:
        v = step.op(v_size, step.op(v_size, v))  # transposed
        k = step.op(k_size, k)
    return Keys(k, v, cells, ("f16", "f16"))


def causal_mask(step: Step) -> Tensor:
    element = HALF if step.context.flash_attention else FLOAT
    return step.shared_input(f"mask {step.layer.windowed}", element * _keys(step) * step.tokens)


def _keys(step: Step) -> int:
    return (
        step.context.cells_of(step.layer)
        if step.shape.has_cache
        else round_up(step.tokens, CELL_STEP)
    )


def _projected(step: Step, name: str, x: Tensor, size: int) -> Tensor:
    return step.linear(name, x) if name in step.weights else step.op(size, x)


def _positioned(step: Step, norm: str, x: Tensor, size: int, heads: int) -> Tensor:
    if step.shape.architecture == "minimax-m2":  # its norm is over all heads, and so in place
        return step.rope(step.norm(norm, x.base or x).view(), size)
    x = step.norm(norm, x, size, heads)
    return x if step.shape.architecture in _WITHOUT_ROPE else step.rope(x, size)


def rotated(step: Step, x: Tensor, which: str, size: int | None = None) -> Tensor:
    layer, context = step.layer, step.context
    kind, head = (context.cache_k, layer.key) if which == "k" else (context.cache_v, layer.value)
    if not is_quantized(kind) or head % _ROTATION or step.shape.latent or not step.shape.has_cache:
        return x
    side = head & -head if which == "k" else _ROTATION
    matrix = step.shared_input(f"{which} rotation {layer.windowed}", FLOAT * side * side)
    return step.op(size or x.size, matrix, x.view()).view()


def store_keys(step: Step, k: Tensor, v: Tensor | None) -> None:
    cache, windowed = Tensor(0, (), step.cache_device), step.layer.windowed
    cells = LONG_INDEX * step.tokens
    step.store(cache, k.view(), step.shared_input(f"k cells {windowed}", cells))
    if v:
        if not step.context.flash_attention:  # a transposed V is scattered element by element
            cells *= value_row(step.shape, step.context, step.layer)
        step.store(cache, v.view(), step.shared_input(f"v cells {windowed}", cells))


def attend(
    step: Step,
    q: Tensor,
    make_mask: MaskMaker | None = None,
    keys: Keys | None = None,
    expand: Tensor | None = None,
) -> Tensor:
    """`keys` stand in for the layer's cache. `expand` is MLA's weight from latent values."""
    layer, context, shape = step.layer, step.context, step.shape
    k_bytes, v_bytes = cache_bytes(shape, context, layer)
    k, v, cells, (k_kind, v_kind) = keys or Keys(
        Tensor(k_bytes, (), step.cache_device),
        Tensor(v_bytes or k_bytes, (), step.cache_device),
        _keys(step),
        (context.cache_k, context.cache_v),
    )
    make_mask = make_mask or (lambda: causal_mask(step))
    sinks = [step.weights["attn_sinks"]] if "attn_sinks" in step.weights else []
    out_size = step.floats(layer.heads * layer.value)
    rows = cells * context.streams * layer.kv_heads
    is_biased = shape.architecture in BIASED_SCORES
    if context.flash_attention and not is_biased:
        k, v = _as_half(step, k, k_kind), _as_half(step, v, v_kind)
        out = step.op(out_size, q.view(), k, v, make_mask(), *sinks)
        # The kernel reads f16, so it converts a whole layer's cache behind its output.
        if k_kind not in ("f16", "f32"):
            out.device_extra += HALF * rows * layer.key
        if v_kind not in ("f16", "f32") and (v_bytes or step.cache_device == HOST):
            out.device_extra += HALF * rows * layer.value
        if not has_flash_kernel(shape):
            out.device = HOST
    else:
        if shape.compressing:  # the values are not stored transposed
            v = step.op(v.size, v)
        scores = step.op(step.floats(layer.heads * cells), k, q.view())
        if is_biased:  # gathered by each key's distance, and then laid out as the scores are
            distances = step.shared_input(f"distances {layer.windowed}", step.floats(cells))
            gathered = step.op(scores.size, step.op(scores.size, distances))
            scores = step.op(scores.size, scores, gathered, step.op(scores.size, gathered))
        if sinks:
            scores = step.scaled(scores, sinks[0], step.tokens * layer.heads, make_mask())
        else:
            scores = step.elementwise(scores, make_mask())
        if shape.latent:
            v = step.op(k_bytes * layer.value // layer.key, v)
        out = step.op(out_size, v, scores)
    if expand:
        size = step.floats(layer.heads * step.width("attn_v_b"))
        out = step.weighted(size, expand, step.tokens // context.streams, out.view())
    if expand or not context.flash_attention:
        out = step.op(out.size, out.view())
        if not context.flash_attention and not step.launch.cache_on_device:
            out.device = HOST
    step.settle()
    return out


def _as_half(step: Step, cache: Tensor, kind: str) -> Tensor:
    return step.op(cache.size // 2, cache) if kind == "f32" else cache


def _latent(step: Step, x: Tensor, mask: MaskMaker | None) -> Tensor:
    layer = step.layer
    rotary = max(layer.key - layer.value, 1)
    if "attn_q_a" in step.weights:
        q = step.linear("attn_q_b", step.norm("attn_q_a_norm", step.linear("attn_q_a", x)))
    else:
        q = step.linear("attn_q", x)
    absorb = step.weight("attn_k_b")
    absorbed = step.weighted(step.floats(layer.heads * layer.value), absorb, step.tokens, q.view())
    q = step.rope(q.view(), step.floats(layer.heads * rotary))
    q = step.op(step.floats(layer.heads * layer.key), absorbed.view(), q)
    if "attn_kv_a_mqa" in step.weights:  # or else it reads an earlier layer's cache
        both = step.linear("attn_kv_a_mqa", x)
        latent = step.norm("attn_kv_a_norm", both.view(), step.floats(layer.value))
        positioned = step.rope(both.view(), step.floats(rotary))
        store_keys(step, step.op(both.size, latent.view(), positioned), None)
    return attend(step, q, mask, expand=step.weight("attn_v_b")).view()
