"""A model's shapes, from a Hugging Face config.json."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from infercts.errors import InputError
from infercts.models import needs
from infercts.models.shapes import Attention, Convolution, Shapes

_MOST_BYTES = 16 * 2**20
_NESTS = "text_config", "llm_config", "language_config"
_OLDER_NAMES = {
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_positions": "max_position_embeddings",
    "num_kv_heads": "num_key_value_heads",
    "multi_query_group_num": "num_key_value_heads",
    "attention_head_dim": "head_dim",
    "sliding_window_size": "sliding_window",
    "torch_dtype": "dtype",
}
_GEMMA_3 = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
}
_WINDOW_IN_EVERY_LAYER = "mistral", "mixtral", "phi3", "phimoe", "starcoder2"
_SINKS_IN_EVERY_LAYER = "gpt_oss", "deepseek_v4", "granite_swa", "granitemoe_swa"
_ENCODERS = "bert", "roberta", "xlm-roberta", "distilbert", "modernbert"
_RECURRENT_KEY = re.compile(r"mamba|ssm_|^linear_(attn|conv|key)|^conv_L_cache$|^state_size$")
_EXPERTS_KEY = re.compile(r"(moe_)?n(um)?_(local_|routed_)?experts")

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None
Factor = Annotated[float, msgspec.Meta(ge=0, lt=2**31)] | None


class _Config(msgspec.Struct):
    model_type: str = ""
    dtype: str | None = None
    hidden_size: Count = None
    max_position_embeddings: Count = None
    num_attention_heads: Count = None
    num_key_value_heads: Count = None
    multi_query: bool = False
    new_decoder_architecture: bool = False
    head_dim: Count = None
    v_head_dim: Count = None
    global_head_dim: Count = None
    num_global_key_value_heads: Count = None
    swa_num_attention_heads: Count = None
    swa_num_key_value_heads: Count = None
    swa_head_dim: Count = None
    swa_v_head_dim: Count = None
    kv_lora_rank: Count = None
    qk_nope_head_dim: Count = None
    qk_rope_head_dim: Count = None
    sliding_window: Count = None
    use_sliding_window: bool | None = None
    attention_chunk_size: Count = None
    layer_types: list[str] | None = None
    per_layer_config: dict[str, dict[str, Any]] = {}
    attn_logit_softcapping: Factor = None
    attention_multiplier: Factor = None
    query_pre_attn_scalar: Factor = None
    add_full_attention_sink_bias: bool = False
    add_swa_attention_sink_bias: bool = False
    sconv_kernel_size: Count = None
    index_n_heads: Count = None
    index_head_dim: Count = None
    index_topk: Count = None
    compress_ratios: list[int] = []
    compress_rates: dict[str, int] = {}
    candidate_topk_blocks: Count = None
    candidate_block_size: Count = None

    def required(self, name: str) -> int:
        if not (value := getattr(self, name)):
            raise ValueError(f"it gives no `{name}`")
        return int(value)


def shapes_of_config(path: Path) -> Shapes:
    try:
        with path.open("rb") as file:
            whole = json.loads(file.read(_MOST_BYTES))
        if not isinstance(whole, dict):
            raise ValueError("it is no JSON object, so it is no model's config")
        return _shapes(_flattened(whole))
    except OSError as problem:
        raise InputError(f"{path}: {problem.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as problem:
        raise InputError(f"{path}: it is neither a GGUF nor JSON: {problem}") from None
    except (ValueError, msgspec.ValidationError) as problem:
        raise InputError(f"{path}: {problem}") from None


def _flattened(whole: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model keeps its decoder's fields in an object of their own."""
    nest: Any = next((whole[key] for key in _NESTS if isinstance(whole.get(key), dict)), {})
    fields = {
        key: value for part in (whole, nest) for key, value in part.items() if value is not None
    }
    older = {name: fields[old] for old, name in _OLDER_NAMES.items() if old in fields}
    return _implied(fields) | older | fields


def _implied(fields: dict[str, Any]) -> dict[str, Any]:
    """What a model's class knows, and its file leaves out or names otherwise."""
    kind = str(fields.get("model_type"))
    if kind.startswith("inkling"):
        return {"sconv_kernel_size": fields.get("conv_kernel_size")}
    if kind == "mimo_v2_flash" and isinstance(kv_heads := fields.get("num_key_value_heads"), int):
        return {"swa_num_key_value_heads": 2 * kv_heads, "add_swa_attention_sink_bias": True}
    return _GEMMA_3 if kind == "gemma3_text" else {}


def _shapes(fields: dict[str, Any]) -> Shapes:
    config = msgspec.convert(fields, _Config, strict=False)
    if fields.get("is_encoder_decoder") or config.model_type in _ENCODERS:
        raise ValueError(needs.NOT_CAUSAL)
    given = [key for key, value in fields.items() if value]
    has = {
        needs.EXPERTS: any(map(_EXPERTS_KEY.fullmatch, given)),
        needs.RECURRENT: any(map(_RECURRENT_KEY.search, given))
        or {"linear_attention", "mamba", "conv"} & {*(config.layer_types or ())},
        needs.LATENT: config.kv_lora_rank,
        needs.CHUNKED: config.attention_chunk_size,
        needs.BIAS: {"alibi", "rel_extent"} & {*given} or config.model_type == "bloom",
        needs.ENCODERS: {"vision_config", "audio_config"} & {*given},
    }
    attends = config.num_attention_heads or not has[needs.RECURRENT]
    attention = _attention_by_layer(config, fields) if attends else []
    indexer, left = None, list[str]()
    if k := config.index_topk:
        heads, size = map(config.required, ("index_n_heads", "index_head_dim"))
        pool = config.candidate_topk_blocks
        candidates = (pool, config.required("candidate_block_size")) if pool else None
        ratios = [*config.compress_ratios, *config.compress_rates.values()]
        indexer, left = needs.indexer_of(heads, size, k, ratios, candidates)
    return Shapes(
        dtype="float16" if config.dtype == "float16" else "bfloat16",
        max_len=config.max_position_embeddings or 0,
        attention=tuple(attention),
        convolutions=_convolutions(config, attention),
        indexer=indexer,
        untested=(*(need for need, is_needed in has.items() if is_needed), *left),
    )


def _attention_by_layer(config: _Config, fields: dict[str, Any]) -> list[Attention]:
    if not (config.per_layer_config and config.layer_types):
        return _attention(config)
    own = {int(layer): changes for layer, changes in config.per_layer_config.items()}
    layers = (
        msgspec.convert(fields | own.get(n, {}) | {"layer_types": [kind]}, _Config, strict=False)
        for n, kind in enumerate(config.layer_types)
    )
    return list(dict.fromkeys(kind for layer in layers for kind in _attention(layer)))


def _attention(config: _Config) -> list[Attention]:
    heads = config.required("num_attention_heads")
    kv_heads = config.num_key_value_heads or heads
    if config.multi_query and not config.new_decoder_architecture:
        kv_heads = 1
    if config.kv_lora_rank:
        kv_heads, size = heads, config.required("qk_nope_head_dim") + (config.qk_rope_head_dim or 0)
    else:
        size = config.head_dim or config.required("hidden_size") // heads
    scalar, everywhere = config.query_pre_attn_scalar, config.model_type in _SINKS_IN_EVERY_LAYER
    scale = config.attention_multiplier or (scalar**-0.5 if scalar else None)
    softcap = config.attn_logit_softcapping or None
    full_size, window_size = config.global_head_dim or size, config.swa_head_dim or size
    full = Attention(
        heads=(heads, config.num_global_key_value_heads or kv_heads),
        head_size=(full_size, config.v_head_dim or full_size),
        softcap=softcap,
        scale=scale,
        sinks=everywhere or config.add_full_attention_sink_bias,
    )
    windowed = Attention(
        name="window",
        heads=(config.swa_num_attention_heads or heads, config.swa_num_key_value_heads or kv_heads),
        head_size=(window_size, config.swa_v_head_dim or config.v_head_dim or window_size),
        window=config.sliding_window or config.attention_chunk_size,
        softcap=softcap,
        scale=scale,
        sinks=everywhere or config.add_swa_attention_sink_bias,
    )
    if not windowed.window or config.use_sliding_window is False:
        return [full]
    if kinds := config.layer_types:
        is_local = ["sliding" in kind or "chunked" in kind for kind in kinds]
        has_full = any(kind in ("full_attention", "attention", "hybrid") for kind in kinds)
        return [full] * has_full + [windowed] * any(is_local) or [full, windowed]
    return [windowed] if config.model_type in _WINDOW_IN_EVERY_LAYER else [full, windowed]


def _convolutions(config: _Config, attention: list[Attention]) -> tuple[Convolution, ...]:
    """Over K and V, and over the hidden state, which is cut into as many heads."""
    if not (taps := config.sconv_kernel_size):
        return ()
    streams = (
        Convolution(heads=kind.heads[1], width=width, taps=taps)
        for kind in attention
        for width in (kind.head_size[0], config.required("hidden_size") // kind.heads[1])
    )
    return tuple(dict.fromkeys(streams))
