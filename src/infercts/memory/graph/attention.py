"""Attention's nodes: plain, gated or latent, with or without flash attention."""

from collections.abc import Callable

from infercts.memory.context import cache_bytes, has_flash_kernel, value_row
from infercts.memory.graph.nodes import Tensor
from infercts.memory.graph.step import LONG_INDEX, Step
from infercts.memory.launch import HOST
from infercts.memory.units import FLOAT, is_quantized

HALF = 2
_ROTATION = 64  # quantized caches are rotated in blocks of at least this many elements
_WITHOUT_ROPE = ("granitehybrid", "nemotron_h", "nemotron_h_moe")


def attention(step: Step, x: Tensor, mask: Callable[[], Tensor] | None = None) -> Tensor:
    """`mask` makes one in place of the causal mask, where an indexer has chosen the keys."""
    if "attn_kv_a_mqa" in step.weights and "attn_k_b" in step.weights and step.shape.latent:
        return step.linear("attn_output", _latent(step, x))
    layer = step.layer
    fused = step.linear("attn_qkv", x) if "attn_qkv" in step.weights else None
    q_size = step.floats(layer.heads * layer.key)
    projected = fused or _projected(step, "attn_q", x, q_size)
    q = _positioned(step, "attn_q_norm", projected.view(), q_size, layer.heads)
    q = _rotated(step, q, "k")
    if layer.cached or not step.shape.causal:
        k_size, v_size = (step.floats(layer.kv_heads * size) for size in (layer.key, layer.value))

        def key() -> Tensor:
            k = (fused or _projected(step, "attn_k", x, k_size)).view()
            return _rotated(step, _positioned(step, "attn_k_norm", k, k_size, layer.kv_heads), "k")

        def value() -> Tensor:
            return _rotated(
                step, (fused or _projected(step, "attn_v", x, v_size)).view(), "v", v_size
            )

        if any(other.windowed for other in step.shape.layer_kinds):
            k, v = key(), value()
        else:
            v, k = value(), key()
        _store(step, k, v)
    out = _rotated(step, _attend(step, q, mask).view(), "v")
    if not fused and projected.size == 2 * q_size:  # the projection holds a gate as well
        out = step.elementwise(out, step.elementwise(step.op(q_size, projected.view())))
    elif "attn_gate" in step.weights and not layer.recurrent:
        out = step.elementwise(out, step.elementwise(step.linear("attn_gate", x)))
    return step.linear("attn_output", out) if "attn_output" in step.weights else out


def causal_mask(step: Step) -> Tensor:
    element = HALF if step.context.flash_attention else FLOAT
    return step.shared_input(f"mask {step.layer.windowed}", element * _keys(step) * step.tokens)


def _keys(step: Step) -> int:
    return step.context.cells_of(step.layer) if step.shape.causal else step.tokens


def _projected(step: Step, name: str, x: Tensor, size: int) -> Tensor:
    return step.linear(name, x) if name in step.weights else step.op(size, x)


def _positioned(step: Step, norm: str, x: Tensor, size: int, heads: int) -> Tensor:
    x = step.norm(norm, x, size, heads)
    return x if step.shape.architecture in _WITHOUT_ROPE else step.rope(x, size)


def _rotated(step: Step, x: Tensor, which: str, size: int | None = None) -> Tensor:
    layer, context = step.layer, step.context
    kind, head = (context.cache_k, layer.key) if which == "k" else (context.cache_v, layer.value)
    if not is_quantized(kind) or head % _ROTATION or step.shape.latent:
        return x
    side = head & -head if which == "k" else _ROTATION
    matrix = step.shared_input(f"{which} rotation {layer.windowed}", FLOAT * side * side)
    return step.op(size or x.size, matrix, x.view()).view()


def _store(step: Step, k: Tensor, v: Tensor | None) -> None:
    cache, windowed = Tensor(0, (), step.cache_device), step.layer.windowed
    cells = LONG_INDEX * step.tokens
    step.store(cache, k.view(), step.shared_input(f"k cells {windowed}", cells))
    if v:
        if not step.context.flash_attention:  # a transposed V is scattered element by element
            cells *= value_row(step.shape, step.context, step.layer)
        step.store(cache, v.view(), step.shared_input(f"v cells {windowed}", cells))


def _attend(
    step: Step,
    q: Tensor,
    make_mask: Callable[[], Tensor] | None = None,
    expand: Tensor | None = None,
) -> Tensor:
    """`expand` is MLA's weight from latent values to each head's own."""
    layer, context = step.layer, step.context
    k_bytes, v_bytes = cache_bytes(step.shape, context, layer)
    k = Tensor(k_bytes, (), step.cache_device)
    v = Tensor(v_bytes or k_bytes, (), step.cache_device)
    make_mask = make_mask or (lambda: causal_mask(step))
    sinks = [step.weights["attn_sinks"]] if "attn_sinks" in step.weights else []
    out_size = step.floats(layer.heads * layer.value)
    rows = _keys(step) * context.streams * layer.kv_heads
    if context.flash_attention:
        k, v = _as_half(step, k, context.cache_k), _as_half(step, v, context.cache_v)
        out = step.op(out_size, q.view(), k, v, make_mask(), *sinks)
        # The kernel reads f16, so it converts a whole layer's cache behind its output.
        if context.cache_k not in ("f16", "f32"):
            out.device_extra += HALF * rows * layer.key
        if context.cache_v not in ("f16", "f32") and (v_bytes or step.cache_device == HOST):
            out.device_extra += HALF * rows * layer.value
        if not has_flash_kernel(step.shape):
            out.device = HOST
    else:
        scores = step.op(step.floats(layer.heads * _keys(step)), k, q.view())
        if sinks:
            scores = step.scaled(scores, sinks[0], step.tokens * layer.heads, make_mask())
        else:
            scores = step.elementwise(scores, make_mask())
        if step.shape.latent:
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


def _latent(step: Step, x: Tensor) -> Tensor:
    layer = step.layer
    rotary = layer.key - layer.value
    if "attn_q_a" in step.weights:
        q = step.linear("attn_q_b", step.norm("attn_q_a_norm", step.linear("attn_q_a", x)))
    else:
        q = step.linear("attn_q", x)
    absorb = step.weight("attn_k_b")
    absorbed = step.weighted(step.floats(layer.heads * layer.value), absorb, step.tokens, q.view())
    q = step.rope(q.view(), step.floats(layer.heads * rotary))
    q = step.op(step.floats(layer.heads * layer.key), absorbed.view(), q)
    both = step.linear("attn_kv_a_mqa", x)
    latent = step.norm("attn_kv_a_norm", both.view(), step.floats(layer.value))
    _store(
        step, step.op(both.size, latent.view(), step.rope(both.view(), step.floats(rotary))), None
    )
    return _attend(step, q, expand=step.weight("attn_v_b")).view()
