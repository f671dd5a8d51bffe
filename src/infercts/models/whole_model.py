"""The fields of a config.json that belong to no one layer: harmless ones, and untested ones."""

import re
from collections.abc import Iterator
from typing import Any

from infercts.models import needs
from infercts.models.architectures import ENCODERS, Architecture
from infercts.models.fields import Fields

_HARMLESS = {
    "loading": """_name_or_path _commit_hash auto_map transformers_version torchscript use_cache
        cache_implementation _attn_implementation _attn_implementation_autoset use_bfloat16 ep_size
        tokenizer_class tie_word_embeddings tie_encoder_decoder is_decoder language_model_only
        unsloth_fixed unsloth_version id2label label2id moe_shared_expert_overlap""",
    "training": """pretraining_tp seq_aux ignore_index tf_legacy_loss gradient_checkpointing
        initializer_range init_std rescale_prenorm_residual router_jitter_noise""",
    "generation": """do_sample temperature top_k top_p typical_p min_length max_length num_beams
        num_beam_groups num_return_sequences early_stopping remove_invalid_values return_dict
        return_dict_in_generate diversity_penalty length_penalty repetition_penalty suppress_tokens
        begin_suppress_tokens no_repeat_ngram_size encoder_no_repeat_ngram_size num_logits_to_keep
        output_attentions output_hidden_states output_scores output_router_logits
        chunk_size_feed_forward""",
    "the rotary table": """initial_context_length original_max_position_embeddings
        rope_local_base_freq""",
    # These matter only in a kind of layer that the model may lack, or say how many there are.
    "other layers": """intermediate_size use_mtp num_mtp_modules mtp_use_dedicated_embeddings
        mtp_hybrid_override_pattern mtp_layers_block_type""",
}
_TOKENS_AND_TRAINING = re.compile(r"token_(id|index)s?$|dropout|_pdrop$|aux_loss|z_loss")
_ENCODER = re.compile(r"^(vision|visual|audio|video|talker)_config$")
_OF_ENCODERS = re.compile(
    r"(^|_)(vision|visual|image|video|audio|mm|projector|projection|seconds|talker|spatial)(_|$)"
    r"|2wav_config$"
)
# Fields that are harmless where they are false or 0, by what they need otherwise.
_SWITCHES = {
    needs.BIAS: ("alibi", "rel_extent"),
    needs.LOGIT_SOFTCAP: ("final_logit_softcapping",),
    "its cross-attention": ("add_cross_attention", "cross_attention_layers"),
    "its residual stream in fp32": ("residual_in_fp32",),
    "its per-layer embeddings": ("hidden_size_per_layer_input",),
    "its layers that read another layer's cache": ("num_kv_shared_layers",),
    "its feed-forward layers of double width": ("use_double_wide_mlp",),
}
_MULTIPLIERS = "embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"


def untested_in(fields: Fields, architecture: Architecture) -> Iterator[str]:
    both_ways = fields.get(bool | str, "use_bidirectional_attention")
    is_causal = fields.get(bool, "is_causal", "causal") is not False
    is_encoder = fields.flag("is_encoder_decoder") or fields.text("model_type") in ENCODERS
    if is_encoder or not is_causal or both_ways in (True, "all"):
        raise ValueError(needs.NOT_CAUSAL)
    fields.skip(*" ".join(_HARMLESS.values()).split(), *architecture.accounts_for)
    fields.skip_matching(_TOKENS_AND_TRAINING)
    yield from architecture.untested
    if set(fields.sizes("attn_type_list")) - {1}:  # where MiniMax marks its lightning attention
        yield f"{needs.RECURRENT} and projections"
    if both_ways:
        yield needs.BIDIRECTIONAL
    if fields.skip_matching(_ENCODER):
        fields.skip_matching(_OF_ENCODERS)
        yield needs.ENCODERS
    for need, names in _SWITCHES.items():
        if [name for name in names if fields.get(Any, name)]:
            yield need
    if {fields.factor(name) for name in _MULTIPLIERS} - {0, 1}:
        yield needs.MULTIPLIERS
