"""What a model's code knows and its configuration leaves out.

The facts are those of the configuration classes of transformers 5.27 and the models of vLLM 0.36.
"""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from infercts.models import needs


class Architecture(Struct, frozen=True, kw_only=True):
    implied: dict[str, Any] = {}  # values of fields that a file may leave out
    untested: tuple[str, ...] = ()
    accounts_for: tuple[str, ...] = ()  # fields that change no shape, or only what is untested
    # Of every so many layers the last has no window. 0: all have one. None: it is not known.
    window_period: int | None = None
    rope: bool = True
    sinks: bool = False
    norm_after: bool = False  # each layer's output is normalised too
    value_norm: bool = False
    compressed: bool = False  # DeepSeek V4's attention
    gated: bool = True  # whether feed-forward layers have a gate projection
    shared_gate: bool = False  # a sigmoid weighs the shared expert
    expert_bias: bool = False  # in the router's projection too
    fp32_logits: bool = False  # of the router
    mlp_beside_experts: bool = False
    # The checkpoint's names for modules, which quantisation settings refer to.
    attention: str = "self_attn"
    mlp: str = "mlp"
    experts: str = "mlp.experts"
    shared: str = "mlp.shared_experts"
    head: str = "lm_head"

    def but(self, implied: dict[str, Any] | None = None, **changes: Any) -> "Architecture":
        return replace(self, implied=self.implied | (implied or {}), **changes)


_LLAMA = Architecture(implied={"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4})
_MISTRAL = _LLAMA.but(window_period=0)
_QWEN2 = _LLAMA.but({"qkv_bias": True, "use_sliding_window": False})
_QWEN3 = _LLAMA.but({"use_qk_norm": True, "use_sliding_window": False})
_QWEN3_NEXT = _QWEN3.but(
    {
        "attn_output_gate": True,
        "use_gemma_norm": True,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "norm_topk_prob": True,
    },
    shared_gate=True,
    shared="mlp.shared_expert",
)
_GEMMA = _LLAMA.but(
    {"hidden_act": "gelu_pytorch_tanh", "use_gemma_norm": True, "head_dim": 256},
    untested=(needs.MULTIPLIERS,),
)
_GEMMA2 = _GEMMA.but(
    {"num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256},
    norm_after=True,
    window_period=2,
)
_DEEPSEEK2 = _LLAMA.but({"rope_interleave": True}, fp32_logits=True)
_BIASED_SIGMOID = {"scoring_func": "sigmoid", "use_routing_bias": True, "norm_topk_prob": True}
_DEEPSEEK3 = _DEEPSEEK2.but(_BIASED_SIGMOID)
_DEEPSEEK4 = _DEEPSEEK3.but(
    {"scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0, "qk_rope_head_dim": 64},
    untested=(needs.HYPER_CONNECTIONS,),
    accounts_for=("hc_mult", "hc_eps", "hc_sinkhorn_iters"),
    sinks=True,
    compressed=True,
    attention="attn",
    experts="ffn.experts",
    shared="ffn.shared_experts",
    head="head",
)
_GLM4_MOE = _LLAMA.but(
    _BIASED_SIGMOID | {"partial_rotary_factor": 0.5, "attention_out_bias": False},
    untested=(needs.FP32_ROUTER,),
    fp32_logits=True,
)
_MINIMAX = _LLAMA.but(
    _BIASED_SIGMOID | {"use_qk_norm": True, "qk_norm_type": "per_layer"},
    untested=(needs.FP32_ROUTER,),
    fp32_logits=True,
    experts="block_sparse_moe.experts",
    shared="block_sparse_moe.shared_experts",
)
_MINIMAX3 = _MINIMAX.but(
    {"qk_norm_type": "per_head", "use_gemma_norm": True, "hidden_act": "swigluoai"}
)

# By `model_type`, without the `_text` of a multimodal model's decoder.
_KNOWN = {
    **dict.fromkeys(("llama", "granite", "nemotron-nas", "deci", "seed_oss"), _LLAMA),
    **dict.fromkeys(("mistral", "ministral", "ministral3", "phi3"), _MISTRAL),
    "mixtral": _MISTRAL.but({"norm_topk_prob": True}, experts="block_sparse_moe.experts"),
    "smollm3": _LLAMA.but({"no_rope_layer_interval": 4}),
    "llama4": _LLAMA.but(
        {"no_rope_layer_interval": 4, "attention_chunk_size": 8192, "use_qk_norm": True}
        | {"attn_temperature_tuning": True, "scoring_func": "sigmoid", "n_shared_experts": 1},
        untested=("routing weights that scale the experts' inputs; scaled outputs are tested",),
        accounts_for=("floor_scale", "attn_scale", "intermediate_size_mlp"),
        mlp="feed_forward",
        experts="feed_forward.experts",
        shared="feed_forward.shared_expert",
    ),
    **dict.fromkeys(("qwen2", "qwen2_vl", "qwen2_5_vl", "qwen2_5_omni"), _QWEN2),
    "qwen2_moe": _QWEN2.but(shared_gate=True, shared="mlp.shared_expert"),
    **dict.fromkeys(("qwen3", "qwen3_vl"), _QWEN3.but({"head_dim": 128})),
    "qwen3_moe": _QWEN3,
    **dict.fromkeys(("qwen3_vl_moe", "qwen3_omni_moe"), _QWEN3.but({"norm_topk_prob": True})),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _QWEN3_NEXT),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA2.but(
        {"use_qk_norm": True, "max_position_embeddings": 131072, "vocab_size": 262208},
        window_period=6,
    ),
    "gemma4": _GEMMA2.but(
        {"use_qk_norm": True, "use_gemma_norm": False, "attention_multiplier": 1.0}
        | {"norm_topk_prob": True},
        window_period=6,
        accounts_for=("attention_k_eq_v", "vocab_size_per_layer_input"),
        value_norm=True,
        fp32_logits=True,
        mlp_beside_experts=True,
        experts="experts",
    ),
    "gpt_oss": _LLAMA.but(
        {"attention_bias": True, "norm_topk_prob": True, "rms_norm_eps": 1e-5}
        | {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 7.0},
        window_period=2,
        sinks=True,
        expert_bias=True,
    ),
    "deepseek_v2": _DEEPSEEK2,
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe_lite"), _DEEPSEEK3),
    "glm_moe_dsa": _DEEPSEEK3.but({"indexer_rope_interleave": True}),
    **dict.fromkeys(("deepseek_v4", "deepseek_v41"), _DEEPSEEK4),
    "glm4": _LLAMA.but(
        {"partial_rotary_factor": 0.5, "rope_interleave": True, "attention_out_bias": False},
        norm_after=True,
    ),
    **dict.fromkeys(("glm4_moe", "glm4v_moe"), _GLM4_MOE),
    "minimax_m2": _MINIMAX,
    **dict.fromkeys(("minimax_m3", "minimax_m3_vl"), _MINIMAX3),
    "nemotron_h": _LLAMA.but(
        _BIASED_SIGMOID | {"hidden_act": "relu2", "rms_norm_eps": 1e-5},
        rope=False,
        gated=False,
        fp32_logits=True,
        attention="mixer",
        mlp="mixer",
        experts="mixer.experts",
        shared="mixer.shared_experts",
    ),
}
# Of these, only the attention is known.
_PARTLY_KNOWN = {
    **dict.fromkeys(("phimoe", "starcoder2"), Architecture(window_period=0)),
    **dict.fromkeys(("granite_swa", "granitemoe_swa"), Architecture(sinks=True)),
    "bloom": Architecture(implied={"alibi": True}),
    "inkling": Architecture(implied={"sconv_kernel_size": 4}),
    "mimo_v2_flash": Architecture(implied={"add_swa_attention_sink_bias": True}),
}
_BY_CLASS = {name.replace("_", ""): architecture for name, architecture in _KNOWN.items()}
ENCODERS = "bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "nomic_bert"


def architecture_of(model_type: str, classes: list[str]) -> Architecture:
    """An engine goes by the class, so a known one stands in for an unknown type."""
    name = model_type.removesuffix("_text")
    by_class = (_BY_CLASS.get(it.removesuffix("ForCausalLM").lower()) for it in classes)
    if known := _KNOWN.get(name) or next(filter(None, by_class), None):
        return known
    partly = _PARTLY_KNOWN.get(name, Architecture())
    return partly.but(untested=(needs.unknown_architecture(model_type),))
