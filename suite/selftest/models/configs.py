"""Small configurations with the fields of public models."""

import json

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "vocab_size": 1000,
    "sliding_window": None,
}
BOTH = ["sliding_attention", "full_attention"]
GPT_OSS = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "head_dim": 64,
    "sliding_window": 128,
    "layer_types": BOTH,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False},
    "quantization_config": {"quant_method": "mxfp4"},
}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 2048,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
    "quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"},
}
INDEXED = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 512}
DEEPSEEK_V32 = DEEPSEEK_V3 | INDEXED | {"model_type": "deepseek_v32"}
QWEN3_5 = {
    "model_type": "qwen3_5_moe_text",
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
DEEPSEEK_V41 = INDEXED | {
    "model_type": "deepseek_v41",
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_ratios": [0, 2, 2, 2],
}
_NARROW = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
_NARROW_LATENT = _NARROW | {"q_lora_rank": 128, "moe_intermediate_size": 128, "index_topk": 64}
# Between them, these use every operation.
SMALL = {
    "llama": _NARROW | {"head_dim": 64, "num_key_value_heads": 2, "sconv_kernel_size": 4},
    "gpt-oss": GPT_OSS | _NARROW | {"num_key_value_heads": 2, "num_local_experts": 8},
    "deepseek-v3": DEEPSEEK_V3 | _NARROW_LATENT | {"index_topk": None},
    "deepseek-v32": DEEPSEEK_V32 | _NARROW_LATENT,
    "deepseek-v41": DEEPSEEK_V41
    | _NARROW
    | {"q_lora_rank": 128, "o_lora_rank": 32, "candidate_topk_blocks": 128}
    | {"candidate_block_size": 8},
    "qwen": QWEN3_5
    | _NARROW
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_key_value_heads": 1}
    | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
}


def write_config(folder, beside=None, **changes):
    """Llama's with the changes. `beside` goes into hf_quant_config.json."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA | changes))
    if beside:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
    return folder / "config.json"
