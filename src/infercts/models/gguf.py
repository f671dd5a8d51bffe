"""A GGUF's header, as the fields that a config.json would have."""

import re
from collections.abc import Iterator
from typing import Any

from infercts.memory.header import Header
from infercts.memory.shape import Shape
from infercts.memory.units import TENSOR_TYPES
from infercts.models import needs
from infercts.models.fields import Fields

_MODEL_TYPES = {
    "qwen2moe": "qwen2_moe",
    "qwen2vl": "qwen2_vl",
    "qwen3moe": "qwen3_moe",
    "qwen3vl": "qwen3_vl",
    "qwen3vlmoe": "qwen3_vl_moe",
    "qwen3next": "qwen3_next",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "gpt-oss": "gpt_oss",
    "deepseek2": "deepseek_v2",
    "deepseek32": "deepseek_v32",
    "deepseek4": "deepseek_v4",
    "deepseek41": "deepseek_v41",
    "glm4moe": "glm4_moe",
    "glm-dsa": "glm_moe_dsa",
    "minimax-m2": "minimax_m2",
    "minimax-m3": "minimax_m3",
    "mistral3": "ministral3",
    "nemotron_h_moe": "nemotron_h",
}
_RENAMED = {
    "vocab_size": "vocab_size",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.scale": "attention_multiplier",
    "attention.max_alibi_bias": "alibi",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.compress_ratios": "compress_ratios",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logit_scale",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "leading_dense_block_count": "first_k_dense_replace",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "hash_layer_count": "num_hash_layers",
    "nextn_predict_layers": "num_nextn_predict_layers",
}
_INDEXER = {"head_count": "index_n_heads", "key_length": "index_head_dim", "top_k": "index_topk"}
_SCORES = {1: "softmax", 2: "sigmoid", 3: "softmax", 4: "sqrtsoftplus"}
# `Shape` reads these, or they only fill the rotary table, or they say nothing of the computation.
_UNDERSTOOD = re.compile(
    r"^(general|tokenizer|split|quantize|ssm)\.|^rope\.(scaling|freq_base)|rope_freq_base$"
    r"|^(block_count|(context|embedding|feed_forward)_length|full_attention_interval)$"
    r"|^attention\.(head_count|(key|value)_length|sliding_window|causal|recurrent_layers"
    r"|kv_source_layers|indexer\.(types|source_layers))"
)
_DELTA_RULE = "qwen3next", "qwen35", "qwen35moe", "qwen4exp"
_UNQUANTIZED = "f32", "f16", "bf16"


def config_of_header(header: Header, source: str) -> tuple[dict[str, Any], list[str]]:
    """The fields, and what the header says that they cannot."""
    shape, metadata = Shape(source, header.architecture, header.metadata), Fields(header.metadata)
    metadata.skip_matching(_UNDERSTOOD)
    names = {weight.name.split(".", 2)[-1] for weight in header.weights}
    embedding = next((it.shape for it in header.weights if it.name == "token_embd.weight"), ())
    layers = shape.layers[: shape.trunk or None]
    config: dict[str, Any] = {
        "model_type": _MODEL_TYPES.get(shape.architecture, shape.architecture),
        "dtype": "float16",  # llama.cpp's usual cache
        "is_causal": shape.has_cache and shape.flag("attention.causal", True),
        "hidden_size": shape.embedding,
        "max_position_embeddings": shape.trained_context,
        "vocab_size": embedding[-1] if embedding else None,
        "layer_types": list(_layer_types(shape)),
        "num_attention_heads": shape.count("attention.head_count"),
        "num_key_value_heads": shape.count("attention.head_count_kv"),
    }
    config |= {new: metadata.get(Any, old) for old, new in _RENAMED.items() if old in metadata}
    own = [
        {"intermediate_size": width}
        for width in shape.by_layer("feed_forward_length")[: len(layers)]
    ]
    if any(layer.kv_heads for layer in layers):
        config |= _attention(shape, metadata, names, own)
    if shape.architecture in _DELTA_RULE:
        config |= _delta(shape)
    is_gated = bool({"ffn_gate.weight", "ffn_gate_exps.weight"} & names)
    if is_gated and not shape.architecture.startswith(("gemma", "minimax-m3")):
        config["hidden_act"] = "silu"  # a header does not name the function
    if score := metadata.size("expert_gating_func"):
        config["scoring_func"] = _SCORES.get(score, str(score))
    if "exp_probs_b.bias" in names:
        config["use_routing_bias"] = True
    if shape.architecture in ("llama", "qwen3moe") and shape.count("expert_count"):
        config["norm_topk_prob"] = True
    if limit := metadata.get(float | list[float], "swiglu_clamp_exp", "swiglu_clamp_shexp"):
        config["swiglu_limit"] = max(limit) if isinstance(limit, list) else limit
    config["per_layer_config"] = {str(number): fields for number, fields in enumerate(own)}
    config |= own[-1] if own else {}  # for a layer that predicts further tokens

    matrices = [it for it in header.weights if len(it.shape) > 1 and "token_embd" not in it.name]
    types = {(_type_name(it.type), "_exps" in it.name) for it in matrices}
    if ("mxfp4", True) in types:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    others = sorted({name for name, _ in types - {("mxfp4", True)}} - {*_UNQUANTIZED})
    untested = [needs.weights_in(f"llama.cpp's {', '.join(others).upper()}")] if others else []
    if metadata.sizes("rope.dimension_sections"):
        untested.append(needs.THREE_AXES)
    if metadata.skip_matching(re.compile("^hyper_connection")):
        untested.append(needs.HYPER_CONNECTIONS)
    return config, untested + [needs.unknown_field(*field) for field in metadata.unread()]


def _type_name(kind: int) -> str:
    return TENSOR_TYPES[kind][0].lower() if kind in TENSOR_TYPES else f"type {kind}"


def _layer_types(shape: Shape) -> Iterator[str]:
    for number, layer in enumerate(shape.layers[: shape.trunk or None]):
        if not layer.kv_heads:
            feed_forward = "moe" if shape.count("expert_count") else "mlp"
            yield "linear_attention" if layer.recurrent else feed_forward
        elif layer.indexed and shape.architecture == "minimax-m3":
            yield "minimax_m3_sparse"
        elif shape.architecture == "llama4":
            yield "chunked_attention" if (number + 1) % 4 else "full_attention"
        else:
            yield "sliding_attention" if layer.windowed else "full_attention"


def _attention(
    shape: Shape, metadata: Fields, tensors: set[str], own: list[dict[str, Any]]
) -> dict[str, Any]:
    """Also adds to each layer's `own` fields."""
    rotary = metadata.size("rope.dimension_count")
    config: dict[str, Any] = {"sliding_window": shape.window, "use_sliding_window": True}
    if (shape.latent or shape.compressing) and shape.indexer_key:
        config |= {new: metadata.size(f"attention.indexer.{old}") for old, new in _INDEXER.items()}
    if shape.compressing:
        return config | {"head_dim": shape.layers[0].key, "qk_rope_head_dim": rotary or None}
    if shape.latent:
        key, value = (shape.required(f"attention.{it}_length_mla") for it in ("key", "value"))
        scaling = {
            "type": metadata.text("rope.scaling.type").replace("none", "default"),
            "factor": metadata.factor("rope.scaling.factor"),
            "mscale_all_dim": 10 * metadata.factor("rope.scaling.yarn_log_multiplier"),
        }
        sizes = {"qk_nope_head_dim": key - rotary, "qk_rope_head_dim": rotary, "v_head_dim": value}
        return config | sizes | {"rope_scaling": scaling}
    windowed_rotary = metadata.size("rope.dimension_count_swa") or rotary
    # The largest of each Gemma scales its scores by another size than its heads'.
    is_largest_gemma = (shape.architecture, shape.blocks) in (("gemma2", 46), ("gemma3", 62))
    for fields, layer in zip(own, shape.layers, strict=False):
        if layer.kv_heads:
            fields["num_attention_heads"], fields["head_dim"] = layer.heads, layer.key
            fields["num_key_value_heads"], fields["v_head_dim"] = layer.kv_heads, layer.value
            fields["rotary_dim"] = (windowed_rotary if layer.windowed else rotary) or layer.key
            if shape.architecture in ("gemma2", "gemma3"):
                scalar = shape.embedding / layer.heads if is_largest_gemma else layer.key
                fields["query_pre_attn_scalar"] = scalar
    for name in "full", "swa":
        config[f"add_{name}_attention_sink_bias"] = any("attn_sinks" in it for it in tensors)
    return config | {
        "use_qk_norm": "attn_q_norm.weight" in tensors or None,
        "qkv_bias": bool({"attn_q.bias", "attn_qkv.bias"} & tensors),
        "attention_out_bias": "attn_output.bias" in tensors,
        "rope_interleave": shape.architecture in ("llama", "llama4", "mistral3") or None,
    }


def _delta(shape: Shape) -> dict[str, Any]:
    heads = shape.required("ssm.time_step_rank")
    return {
        "linear_num_key_heads": shape.required("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": shape.required("ssm.state_size"),
        "linear_value_head_dim": shape.required("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": shape.required("ssm.conv_kernel"),
        "mamba_ssm_dtype": "float32",
    }
