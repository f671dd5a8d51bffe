"""The parts of a layer of attention over keys and values, and of the delta rule."""

import re
from collections.abc import Iterator
from typing import Any

from infercts.models import needs
from infercts.models.block import Block
from infercts.models.fields import Fields, Length, shown
from infercts.models.shapes import Attention, Convolution, Delta, Gate, GatedNorm, Part, Rope

_MOST_HEADS, _MOST_HEAD_SIZE = 1024, 2048
# Each of these changes only the table of cosines and sines, which is an input.
_TABLES = "default linear dynamic yarn deepseek_yarn llama3 longrope su proportional mrope"
_TABLE_FIELDS = re.compile(
    "^(rope_theta|(attention_|attn_|extrapolation_|low_freq_|high_freq_|long_|short_)?factor"
    "|beta_(fast|slow)|(long_|short_)?mscale(_all_dim)?|truncate|finetuned|alpha"
    "|(original_)?max_position_embeddings|(mrope_)?interleaved)$"
)
_LAYER_TYPES = {"full": "full_attention", "window": "sliding_attention"}


def head_counts(block: Block, query: int, kv: int, sizes: tuple[int, int]) -> tuple[int, int]:
    """One card's. KV heads are replicated where there are fewer than cards."""
    if query % kv or query > _MOST_HEADS or not 0 < min(sizes) <= max(sizes) <= _MOST_HEAD_SIZE:
        raise ValueError(f"{query} query and {kv} KV heads of size {sizes[0]} cannot be right")
    if query % block.tp or (kv % block.tp and block.tp % kv):
        raise ValueError(f"--tp {block.tp} cannot share out {query} query and {kv} KV heads")
    return query // block.tp, max(kv // block.tp, 1)


def rope_settings(block: Block, layer_type: str = "full_attention") -> Fields:
    settings = block.fields.nested("rope_parameters", "rope_scaling")
    given = block.fields.get(dict[str, Any], "rope_parameters", "rope_scaling") or {}
    if given and all(isinstance(value, dict | None) for value in given.values()):
        settings.skip(*given)  # there is one for each type of layer
        settings = settings.nested(layer_type, *given)
    settings.skip_matching(_TABLE_FIELDS)
    if (kind := settings.text("rope_type", "type") or "default") not in _TABLES.split():
        block.untested.append(f"its rotary embedding of the unknown type {shown(kind)}")
    if settings.sizes("mrope_section"):
        block.untested.append(needs.THREE_AXES)
    if settings.factor("llama_4_scaling_beta"):
        block.untested.append(needs.QUERY_SCALE)
    return settings


def attention(block: Block, kind: str, has_rope: bool) -> Iterator[Part]:
    """`kind` is full, window, chunked or block-sparse."""
    fields, architecture = block.fields, block.architecture
    core = _core(block, kind)
    (heads, kv_heads), (size, v_size) = core.heads, core.head_size
    is_gated = fields.flag("attn_output_gate", "attention_output_gate")
    bias = fields.flag("attention_bias", "use_bias")
    out_bias = fields.get(bool, "attention_out_bias")
    rows = {"q": heads * size * (1 + is_gated), "k": kv_heads * size, "v": kv_heads * v_size}
    modules = {f"{architecture.attention}.{name}_proj": n for name, n in rows.items()}
    yield from block.linear("qkv", block.hidden, modules, fields.flag("qkv_bias") or bias)

    norm_type = fields.text("qk_norm_type") or "per_head"
    if norm_type not in ("per_head", "per_layer"):
        block.untested.append(needs.unknown_value("qk_norm_type", norm_type))
    # Llama 4 has none in its layers without positions.
    if fields.flag("use_qk_norm", "qk_norm") and has_rope:
        for name, count in ("q-norm", heads), ("k-norm", kv_heads):
            shape = (size * count, 1) if norm_type == "per_layer" else (size, count)
            yield from block.norm(name, *shape)
    if architecture.value_norm:
        yield from block.norm("v-norm", v_size, kv_heads)
    rope = _rope(block, core, _LAYER_TYPES.get(kind, "full_attention"))
    if rope and has_rope and architecture.rope:
        yield rope
    if fields.flag("attn_temperature_tuning") and not has_rope:
        block.untested.append(needs.QUERY_SCALE)
    if taps := fields.size("sconv_kernel_size"):
        # Over K and V, and over the hidden state, which is cut into as many heads.
        all_kv_heads = _all_heads(block, kind)[1]
        for width in size, block.hidden // all_kv_heads:
            yield Convolution(heads=kv_heads, width=width, taps=taps)

    if kind == "block-sparse":
        block.untested.append(needs.BLOCK_SPARSE)
    else:
        yield core
    if is_gated:
        yield Gate(name="output-gate", width=heads * v_size, gate_width=heads * v_size, adds=False)
    modules = {f"{architecture.attention}.o_proj": block.hidden}
    yield from block.linear("out", heads * v_size, modules, bias if out_bias is None else out_bias)


def _all_heads(block: Block, kind: str) -> tuple[int, int]:
    fields = block.fields
    heads = fields.required("num_attention_heads", "n_head", "n_heads")
    kv_heads = fields.size("num_key_value_heads", "num_kv_heads", "multi_query_group_num") or heads
    if fields.flag("multi_query") > fields.flag("new_decoder_architecture"):
        kv_heads = 1
    full = heads, fields.size("num_global_key_value_heads") or kv_heads
    if fields.text("model_type") == "mimo_v2_flash":
        kv_heads *= 2
    windowed = (
        fields.size("swa_num_attention_heads") or heads,
        fields.size("swa_num_key_value_heads") or kv_heads,
    )
    return windowed if kind == "window" else full


def _core(block: Block, kind: str) -> Attention:
    fields, is_windowed = block.fields, kind == "window"

    def own(full: str, windowed: str) -> int:
        return (fields.size(full), fields.size(windowed))[is_windowed]

    heads, kv_heads = _all_heads(block, kind)
    usual = fields.size("head_dim", "attention_head_dim", "kv_channels") or block.hidden // heads
    size = own("global_head_dim", "swa_head_dim") or usual
    v_size = own("v_head_dim", "swa_v_head_dim") or fields.size("v_head_dim") or size
    scalar = fields.factor("query_pre_attn_scalar")
    sinks = [fields.flag(f"add_{it}_attention_sink_bias") for it in ("full", "swa")][is_windowed]
    window = fields.get(Length, "sliding_window", "sliding_window_size")
    chunk = fields.size("attention_chunk_size")
    if not {"window": window, "chunked": chunk}.get(kind, True):
        kind = "full"
    return Attention(
        name=kind,
        heads=head_counts(block, heads, kv_heads, (size, v_size)),
        head_size=(size, v_size),
        window=window if kind == "window" else None,
        chunk=chunk if kind == "chunked" else None,
        softcap=fields.factor("attn_logit_softcapping") or None,
        scale=fields.factor("attention_multiplier") or (scalar**-0.5 if scalar else None),
        sinks=sinks or block.architecture.sinks,
    )


def _rope(block: Block, core: Attention, layer_type: str) -> Rope | None:
    fields, size = block.fields, core.head_size[0]
    settings = rope_settings(block, layer_type)
    fractions = settings.factor("partial_rotary_factor"), fields.factor("partial_rotary_factor")
    columns = fields.size("rotary_dim") or int(size * next(filter(None, fractions), 1))
    if settings.text("rope_type", "type") == "proportional":  # whose table holds the other pairs
        columns = size
    interleaved = fields.flag("rope_interleave")
    if not (fields.factor("rope_theta") or settings):
        block.untested.append(needs.missing("position embedding", "rope_theta"))
        return None
    if not 2 <= columns <= size:
        raise ValueError(f"it cannot rotate {columns} columns of a head of {size}")
    return Rope(heads=core.heads, head_size=size, columns=columns & ~1, interleaved=interleaved)


def delta(block: Block) -> Iterator[Part]:
    fields = block.fields
    counts = [fields.required(f"linear_num_{it}_heads") for it in ("key", "value")]
    key_size, value_size = (fields.required(f"linear_{it}_head_dim") for it in ("key", "value"))
    if counts[1] % counts[0] or max(counts[1], key_size, value_size) > _MOST_HEADS:
        raise ValueError(f"{counts[0]} key and {counts[1]} value heads cannot be right")
    key_heads, heads = (block.share(count, "heads of the delta rule") for count in counts)
    is_fp32 = fields.text("mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32"
    core = Delta(
        heads=(key_heads, heads),
        head_size=(key_size, value_size),
        taps=fields.required("linear_conv_kernel_dim"),
        state_dtype="float32" if is_fp32 else "bfloat16",
    )
    width = heads * value_size
    modules = {"linear_attn.in_proj_qkv": core.channels, "linear_attn.in_proj_z": width}
    yield from block.linear("qkvz", block.hidden, modules)
    modules = {"linear_attn.in_proj_b": heads, "linear_attn.in_proj_a": heads}
    yield from block.linear("ba", block.hidden, modules)
    yield core
    gate = fields.text("output_gate_type") or "silu"
    if gate not in ("silu", "swish", "sigmoid"):
        block.untested.append(needs.unknown_value("output_gate_type", gate))
    yield GatedNorm(
        heads=heads,
        size=value_size,
        eps=fields.factor("rms_norm_eps") or 1e-6,
        function="sigmoid" if gate == "sigmoid" else "silu",
    )
    yield from block.linear("out", width, {"linear_attn.out_proj": block.hidden})


def recurrent(block: Block) -> Iterator[Part]:
    """Only the projections of a Mamba-2 layer can be tested, where the file gives their sizes."""
    fields = block.fields
    if not (heads := fields.size("mamba_num_heads")) or "ssm_state_size" not in fields:
        block.untested.append(f"{needs.RECURRENT} and projections")
        return
    block.untested.append(needs.RECURRENT)
    heads = block.share(heads, "recurrent heads")
    inner = heads * fields.required("mamba_head_dim")
    states = max(fields.size("n_groups") // block.tp, 1) * fields.size("ssm_state_size")
    yield from block.linear("in", block.hidden, {"mixer.in_proj": 2 * (inner + states) + heads})
    yield from block.linear("out", inner, {"mixer.out_proj": block.hidden})
