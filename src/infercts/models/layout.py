"""Which kind of attention and of feed-forward layer each block of a model has."""

from typing import Annotated, Any

from msgspec import Meta

from infercts.models import needs
from infercts.models.block import Block
from infercts.models.feed_forward import EXPERT_COUNT
from infercts.models.fields import Fields, Length, Size

MOST_BLOCKS = 1024
_ATTENTION_TYPES = {
    "full": "full_attention attention hybrid global deepseek_sparse_attention indexed_attention *",
    "window": "sliding_attention hybrid_sliding",
    "chunked": "chunked_attention",
    "block-sparse": "minimax_m3_sparse",
    "recurrent": "linear_attention mamba conv recurrent M",
    "compressed": "compressed_sparse_attention heavily_compressed_attention",
    "": "moe mlp E -",
}
_KIND_OF = {name: kind for kind, names in _ATTENTION_TYPES.items() for name in names.split()}
_FEED_FORWARD_OF = {"moe": "experts", "E": "experts", "mlp": "dense", "-": "dense"}
_MAY_BE_LISTS = (  # with a value for each block
    "intermediate_size",
    "moe_intermediate_size",
    "num_experts",
    "moe_topk",
    "num_key_value_heads",
    "sliding_window",
    "rope_theta",
)
_Number = Annotated[int, Meta(ge=0, le=MOST_BLOCKS)]


def layer_types(fields: Fields) -> list[str]:
    listed = fields.texts("layer_types", "layers_block_type")
    return listed or list(fields.text("hybrid_override_pattern"))


def block_count(fields: Fields) -> int:
    """Where the file does not say, enough for one layer of each kind."""
    given = fields.get(_Number, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    listed = len(layer_types(fields)) or len(fields.get(list[Any], "block_configs") or ())
    if (count := listed or given or 12) > MOST_BLOCKS:
        raise ValueError(f"it has {count} layers, and the limit is {MOST_BLOCKS}")
    return int(count)


def own_fields(fields: Fields, number: int) -> Fields:
    """With those that the file gives for this block alone."""
    by_layer = fields.get(dict[str, dict[str, Any]], "per_layer_config") or {}
    if not all(map(str.isdecimal, by_layer)):
        raise ValueError("the keys of `per_layer_config` must be numbers of layers")
    changes: dict[str, Any] = next((own for key, own in by_layer.items() if int(key) == number), {})
    for name in _MAY_BE_LISTS:
        if isinstance(values := fields.peek(name), list) and name not in changes:
            changes = changes | {name: _at(values, number)}
    if config := _at(fields.get(list[dict[str, Any]], "block_configs") or [], number):
        changes = changes | _searched(fields, fields.inner("block_configs", config))
    return fields.changed(changes) if changes else fields


def _searched(model: Fields, config: Fields) -> dict[str, Any]:
    """Llama-Nemotron's blocks, each of which a search has shrunk in its own way."""
    attention, ffn = config.nested("attention"), config.nested("ffn")
    changes: dict[str, Any] = {"hidden_act": ffn.text("hidden_act") or model.text("hidden_act")}
    for half, name in (attention, "no_attention"), (ffn, "no_feed_forward"):
        is_replaced = half.flag("replace_with_linear")
        changes[name] = half.flag("no_op") or is_replaced
        if is_replaced:
            changes["replace_with_linear"] = True  # which nothing reads, so it is listed
    if group := attention.size("n_heads_in_group"):
        changes["num_key_value_heads"] = model.required("num_attention_heads") // group
    if window := attention.size("window_length"):
        changes |= {"sliding_window": window, "sliding_window_pattern": 0}
    if not attention.size("num_sink_tokens"):
        attention.skip("unshifted_sink", "use_prefill_window_in_sink_attention")
    width = int(2 * ffn.factor("ffn_mult") * model.required("hidden_size") / 3)
    return changes | {"intermediate_size": ffn.size("intermediate_size") or -(-width // 256) * 256}


def _at(values: list[Any], number: int) -> Any:
    """A layer that predicts further tokens is like the last one."""
    return values[min(number, len(values) - 1)] if values else None


def has_rope(block: Block) -> bool:
    interval = block.fields.size("no_rope_layer_interval")
    if listed := block.fields.sizes("no_rope_layers"):  # where 1 means that it has
        return bool(_at(listed, block.number))
    return not interval or (block.number + 1) % interval != 0


def attention_kind(block: Block, layer_type: str | None) -> str:
    """Empty where the block has none that the reader knows."""
    fields, ordinal = block.fields, block.number + 1
    interval, is_windowed = fields.size("full_attention_interval"), _is_windowed(block)
    sparse = fields.nested("sparse_attention_config")
    if fields.flag("no_attention"):
        return ""
    if sparse:
        sparse.skip(*fields.get(dict[str, Any], "sparse_attention_config"))
        chosen = _at(sparse.sizes("sparse_attention_freq"), block.number)
        if sparse.get(bool, "use_sparse_attention") is not False and chosen != 0:
            return "block-sparse"
    if layer_type is not None:
        if layer_type not in _KIND_OF:
            block.untested.append(needs.unknown_layers(layer_type))
        kind = _KIND_OF.get(layer_type, "")
        return "full" if kind == "window" and _window_is_off(fields) else kind
    if interval and ordinal % interval:
        return "recurrent"
    if fields.size("attention_chunk_size") and has_rope(block):
        return "chunked"
    return "window" if is_windowed else "full"


def _window_is_off(fields: Fields) -> bool:
    return fields.get(bool, "use_sliding_window") is False


def _is_windowed(block: Block) -> bool:
    fields, number = block.fields, block.number
    first = fields.get(Size, "max_window_layers")
    pattern = fields.get(Size | str, "sliding_window_pattern", "_sliding_window_pattern")
    if _window_is_off(fields) or not fields.get(Length, "sliding_window", "sliding_window_size"):
        return False
    if isinstance(pattern, str) and pattern:  # such as LLLG, for local and global
        return pattern[number % len(pattern)] == "L"
    period = pattern if isinstance(pattern, int) else block.architecture.window_period
    if period is None:  # unless the file says which layers have the window, test both kinds
        return number % 2 == 1 if first is None else bool(number >= first)
    return not period or (number + 1) % period != 0


def feed_forward_kind(block: Block, layer_type: str | None) -> str:
    """`dense`, `experts`, or empty where the block has none."""
    fields, number = block.fields, block.number
    if fields.flag("no_feed_forward"):
        return ""
    if layer_type in _FEED_FORWARD_OF or not block.architecture.gated:
        return _FEED_FORWARD_OF.get(str(layer_type), "")  # each block is one thing only
    frequency = fields.get(Size | list[Size], "moe_layer_freq")
    step = fields.size("decoder_sparse_step", "interleave_moe_layer_step") or 1
    listed = fields.sizes("moe_layers")
    rules = [
        fields.size(*EXPERT_COUNT) > 1,
        fields.get(bool, "enable_moe_block") is not False,
        number >= fields.size("first_k_dense_replace"),
        _at(frequency, number) if isinstance(frequency, list) else number % (frequency or 1) == 0,
        number in listed if listed else (number + 1) % step == 0,
        number not in fields.sizes("mlp_only_layers"),
    ]
    kind = _at(fields.texts("mlp_layer_types"), number)
    if kind == "hash_moe" or number < fields.size("num_hash_layers"):
        block.untested.append(needs.HASH_ROUTING)
    elif kind not in (None, "dense", "sparse", "moe"):
        block.untested.append(needs.unknown_layers(kind))
        return ""
    return "experts" if (all(rules) if kind is None else kind != "dense" and rules[0]) else "dense"
