"""A model's shapes, from a GGUF's header."""

from infercts.memory.header import Header
from infercts.memory.shape import Layer, Shape
from infercts.models import needs
from infercts.models.shapes import Attention, Shapes


def shapes_of_header(header: Header, source: str) -> Shapes:
    shape = Shape(source, header.architecture, header.metadata)
    if not header.metadata.get("attention.causal", True):
        raise shape.error(needs.NOT_CAUSAL)
    sinks = any("attn_sinks" in weight.name for weight in header.weights)
    kinds = {_attention(shape, layer, sinks): None for layer in shape.layers if layer.kv_heads}
    has = {
        needs.EXPERTS: shape.count("expert_count"),
        needs.RECURRENT: any(layer.recurrent for layer in shape.layers),
        needs.LATENT: shape.latent,
        needs.CHUNKED: header.architecture == "llama4",
        needs.BIAS: shape.flag("attention.max_alibi_bias") or header.architecture == "bloom",
    }
    indexer, left = None, list[str]()
    if shape.indexer_key:
        heads, k = (shape.required(f"attention.indexer.{key}") for key in ("head_count", "top_k"))
        ratios = shape.by_layer("attention.compress_ratios")
        indexer, left = needs.indexer_of(heads, shape.indexer_key, k, ratios)
    return Shapes(
        dtype="float16",  # llama.cpp's usual cache
        max_len=shape.trained_context,
        attention=tuple(kinds),
        indexer=indexer,
        untested=(*(need for need, is_needed in has.items() if is_needed), *left),
    )


def _attention(shape: Shape, layer: Layer, sinks: bool) -> Attention:
    kv_heads, sizes = layer.kv_heads, (layer.key, layer.value)
    if shape.latent:
        key, value = (shape.required(f"attention.{part}_length_mla") for part in ("key", "value"))
        kv_heads, sizes = layer.heads, (key, value)
    return Attention(
        name="window" if layer.windowed else "full",
        heads=(layer.heads, kv_heads),
        head_size=sizes,
        window=shape.window if layer.windowed else None,
        softcap=_positive(shape, "attn_logit_softcapping"),
        scale=_positive(shape, "attention.scale"),
        sinks=sinks,
    )


def _positive(shape: Shape, key: str) -> float | None:
    value = shape.flag(key, 0)
    if not isinstance(value, int | float) or not 0 <= value < float("inf"):
        raise shape.error(f"{shape.architecture}.{key} is {value!r:.60}, and must be 0 or more")
    return float(value) or None
