"""A model's layers, from the fields of a Hugging Face config.json."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from infercts.models import attention, feed_forward, latent, layout, needs
from infercts.models.architectures import architecture_of
from infercts.models.block import Block
from infercts.models.fields import Fields, Length, shown
from infercts.models.quantization import Quantization
from infercts.models.shapes import Layer, Linear, Part, Shapes
from infercts.models.whole_model import untested_in

_NESTS = "thinker_config", "text_config", "llm_config", "language_config"
_MOST_WEIGHTS = 2**32  # in one matrix on one card; twice those of Llama 405B's head
_VOCABULARY_TILE = 64  # engines pad the head's rows to a multiple of this
_RECURRENT = re.compile(r"mamba|ssm_|^linear_(attn|conv|key)|^conv_L_cache$|^state_size$")
_RECURRENT_DETAILS = re.compile(r"^(time_step_.*|conv_kernel|chunk_size|expand|use_conv_bias)$")
_DRAFT_LAYERS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "mtp_transformer_layers",
    "num_mtp_layers",
)


def decoder_fields(whole: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model keeps its decoder's fields in an object of their own."""
    fields = {key: value for key, value in whole.items() if value is not None}
    while name := next((key for key in _NESTS if isinstance(fields.get(key), dict)), None):
        fields |= {key: value for key, value in fields.pop(name).items() if value is not None}
    return fields


def shapes_of_config(
    values: dict[str, Any], beside: dict[str, Any], tp: int, cache: str, max_len: int | None
) -> Shapes:
    """The layers, and what else the file says. `beside` holds hf_quant_config.json."""
    fields = Fields(values)
    architecture = architecture_of(fields.text("model_type"), fields.texts("architectures"))
    if fields.text("model_type").startswith("inkling"):
        architecture = architecture.but({"sconv_kernel_size": fields.size("conv_kernel_size") or 4})
    fields = fields.implying(architecture.implied)
    untested = list(untested_in(fields, architecture))
    quantization = Quantization(fields, beside)
    if cache == "auto" and quantization.cache not in ("", "fp8"):
        untested.append(f"its cache in {shown(quantization.cache)}; a 16-bit one is tested")
    trained = fields.get(Length, "max_position_embeddings", "n_positions", "seq_length")
    model = Block(
        fields,
        architecture,
        quantization,
        tp=tp,
        max_len=max_len or trained or 0,
        fp8_cache=(quantization.cache if cache == "auto" else cache) == "fp8",
        untested=untested,
    )
    dtype = "float16" if fields.text("dtype", "torch_dtype") == "float16" else "bfloat16"
    layers = Counter(_layers(model))
    layers.update(dict.fromkeys(_draft_layers(model), 0))
    if "linear_num_value_heads" not in fields and fields.skip_matching(_RECURRENT):
        fields.skip_matching(_RECURRENT_DETAILS)
        if not any(need.startswith(needs.RECURRENT) for need in untested):
            untested.append(f"{needs.RECURRENT} and projections")
    for part in (part for _, parts in layers for part in parts if isinstance(part, Linear)):
        if not 0 < part.n * part.k * part.batch <= _MOST_WEIGHTS:
            raise ValueError(f"its {part.name} matrix of {part.n} by {part.k} cannot be right")
    untested += [needs.unknown_field(*field) for field in fields.unread()]
    return Shapes(
        dtype=dtype if cache in ("auto", "fp8") else cache,
        fp8_cache=model.fp8_cache,
        max_len=model.max_len,
        layers=tuple(
            Layer(kind=k, count=n, parts=parts) for (k, parts), n in layers.items() if parts
        ),
        vocabulary=fields.size("vocab_size"),
        untested=tuple(untested),
    )


def _layers(model: Block) -> Iterator[tuple[str, tuple[Part, ...]]]:
    """Each half of each block as its kind and its parts, and then the head."""
    fields, types = model.fields, layout.layer_types(model.fields)
    for number in range(layout.block_count(fields)):
        own = layout.own_fields(fields, number)
        block = replace(model, fields=own, number=number, prefix=f"layers.{number}.")
        yield from _halves(block, types[number] if types else None)
    yield "head", tuple(_head(model))


def _draft_layers(model: Block) -> Iterator[tuple[str, tuple[Part, ...]]]:
    """The block that predicts further tokens, which a checkpoint may keep in another format."""
    fields, count = model.fields, layout.block_count(model.fields)
    if fields.size(*_DRAFT_LAYERS):
        # DeepSeek numbers it after the others, and Qwen keeps it apart.
        is_apart = "mtp_num_hidden_layers" in fields or model.architecture.compressed
        prefix = "mtp.layers.0." if is_apart else f"layers.{count}."
        draft = replace(model, fields=layout.own_fields(fields, count), number=count, prefix=prefix)
        joining = Linear(name="draft-join", n=model.hidden, k=2 * model.hidden)
        yield "draft", (*draft.norm("draft-norm", model.hidden), joining)
        yield from _halves(draft, "full_attention")


def _halves(block: Block, layer_type: str | None) -> Iterator[tuple[str, tuple[Part, ...]]]:
    def half(kind: str, inner: Iterator[Part]) -> tuple[str, tuple[Part, ...]]:
        if not (parts := tuple(inner)):
            return kind, ()
        before = block.norm("norm", block.hidden, residual=True)
        after = block.norm("norm-after", block.hidden) if block.architecture.norm_after else ()
        return kind, (*before, *parts, *after)

    fields, kind = block.fields, layout.attention_kind(block, layer_type)
    has_heads = fields.size("num_attention_heads", "n_head", "n_heads")
    if kind == "recurrent" and "linear_num_value_heads" in fields:
        yield half("delta", attention.delta(block))
    elif kind == "recurrent" or (not has_heads and fields.skip_matching(_RECURRENT)):
        yield half("recurrent", attention.recurrent(block))
    elif kind and block.architecture.compressed:
        ratio = latent.compression_of(block, str(layer_type))
        yield half(f"ratio{ratio}" if ratio else "window", latent.compressed(block, ratio))
    elif kind == "compressed":
        block.untested.append(needs.unknown_layers(str(layer_type)))
    elif kind == "full" and fields.size("kv_lora_rank"):
        yield half("sparse" if fields.size("index_topk") else "latent", latent.latent(block))
        yield "expanded", tuple(latent.expanded(block))
    elif kind and fields.size("kv_lora_rank"):
        block.untested.append(f"its {kind} layers of latent attention")
    elif kind:
        yield half(kind, attention.attention(block, kind, layout.has_rope(block)))
    if kind := layout.feed_forward_kind(block, layer_type):
        yield half(kind, (feed_forward.dense if kind == "dense" else feed_forward.mixture)(block))


def _head(model: Block) -> Iterator[Part]:
    if not (vocabulary := model.fields.size("vocab_size")):
        model.untested.append(needs.missing("head and sampling", "vocab_size"))
        return
    yield from model.norm("norm", model.hidden, residual=True)
    rows = -(-vocabulary // _VOCABULARY_TILE) * _VOCABULARY_TILE
    formats = model.formats(model.architecture.head, model.hidden, only_if_named=True)
    yield Linear(name="head", n=-(-rows // model.tp), k=model.hidden, formats=formats)
