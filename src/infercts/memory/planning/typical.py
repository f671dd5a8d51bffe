"""A header for a model of which only a few figures are known."""

import math
from typing import NamedTuple

from infercts.memory.header import Header, Metadata, Weight

_QUANTIZED = 12  # any quantized type will do, since sizes are set from the total


class Geometry(NamedTuple):
    """Under the names of a Hugging Face config.json."""

    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    num_experts: int = 0
    num_experts_per_tok: int = 0
    head_dim: int = 128
    context_length: int = 131072


# Up to so many billion parameters. docs/memory-python.md has the same table.
_DENSE = {
    0.4: Geometry(30, 576, 9, 3, 49152, head_dim=64),
    2: Geometry(28, 1024, 16, 8, 151936),
    5: Geometry(36, 2560, 32, 8, 151936),
    10: Geometry(36, 4096, 32, 8, 151936),
    40: Geometry(64, 5120, 64, 8, 151936),
    math.inf: Geometry(80, 8192, 64, 8, 151936),
}
_EXPERTS = {
    50: Geometry(48, 2048, 32, 4, 151936, 128, 8),
    math.inf: Geometry(62, 4096, 96, 8, 151936, 128, 8),
}


def typical_geometry(parameters: float, has_experts: bool) -> Geometry:
    table = _EXPERTS if has_experts else _DENSE
    return next(geometry for most, geometry in table.items() if parameters <= most * 1e9)


def typical_header(
    name: str, geometry: Geometry, parameters: float, active: float | None, size: float
) -> Header:
    """The feed-forward takes the parameters that attention and the vocabulary leave."""
    layers, embedding, heads, kv_heads, vocabulary, experts, used, head, context = geometry
    outer = {"token_embd": (embedding, vocabulary), "output": (embedding, vocabulary)}
    block: dict[str, tuple[int, ...]] = {
        "attn_norm": (embedding,),
        "attn_q": (embedding, heads * head),
        "attn_k": (embedding, kv_heads * head),
        "attn_v": (embedding, kv_heads * head),
        "attn_output": (heads * head, embedding),
        "ffn_norm": (embedding,),
    }
    shared = 2 * embedding * vocabulary + layers * sum(map(math.prod, block.values()))
    a_column = 3 * layers * embedding
    width = max(round(max(parameters - shared, parameters / 2) / a_column / (experts or 1)), 1)
    suffix, stack = ("_exps", (experts,)) if experts else ("", ())
    block |= {
        f"ffn_gate{suffix}": (embedding, width, *stack),
        f"ffn_up{suffix}": (embedding, width, *stack),
        f"ffn_down{suffix}": (width, embedding, *stack),
    }
    if experts:
        block["ffn_gate_inp"] = (embedding, experts)
        if active:
            used = min(max(round((active - shared) / (a_column * width)), 2), experts)
    shapes = outer | {
        f"blk.{n}.{key}": shape for n in range(layers) for key, shape in block.items()
    }
    a_parameter = size / sum(map(math.prod, shapes.values()))
    weights, offset = [], 0
    for key, shape in shapes.items():
        taken = math.ceil(math.prod(shape) * a_parameter)
        weights.append(Weight(f"{key}.weight", shape, _QUANTIZED, taken, 0, offset))
        offset += taken
    metadata: Metadata = {
        "block_count": layers,
        "embedding_length": embedding,
        "context_length": context,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "expert_used_count": used,
    }
    architecture = "qwen3moe" if experts else "llama"
    return Header(file=name, architecture=architecture, metadata=metadata, weights=weights)
