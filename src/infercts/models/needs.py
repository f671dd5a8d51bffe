"""What models need and the suite does not test, in one wording for every file format."""

from typing import Any

from infercts.models.fields import shown

ALWAYS = "its embedding look-up, and the random draw of a token"
COLLECTIVES = "collectives between cards"
ENCODERS = "its image, video or audio encoders and decoders"
THREE_AXES = "three-axis positions for images and video; text positions are tested"
RECURRENT = "its recurrent or linear-attention layers, with their own convolution"
LATENT = "attention over a latent cache of this size; the expanded heads are tested"
BLOCK_SPARSE = "its block-sparse attention layers' indexer, and attention over the chosen blocks"
COMPRESSOR = "the compressor that writes the keys of its compressed layers"
BIDIRECTIONAL = "bidirectional attention among the tokens of an image"
BIAS = "the position bias in its attention"
QUERY_SCALE = "the scaling of queries by their position"
HYPER_CONNECTIONS = "the hyper-connections that mix its residual streams"
HASH_ROUTING = "routing by token id in its first layers"
FP32_ROUTER = "its router's fp32 weights; 16-bit ones are tested"
MULTIPLIERS = "the constant factors on its embeddings, layer outputs or logits"
LOGIT_SOFTCAP = "the softcap on its logits"
NOT_CAUSAL = "it is no causal decoder, so it has no paged cache to test"


def unknown_field(path: str, value: Any) -> str:
    """A result is handed to others, so it quotes no text, which might be a path or a secret."""
    is_number = isinstance(value, int | float)
    return f"the unknown field {shown(path, 80)}" + f": {shown(value)}" * is_number


def unknown_value(name: str, value: str) -> str:
    return f"the unknown value {shown(value)} of `{name}`"


def unknown_layers(kind: str) -> str:
    return f"its layers of the unknown type {shown(kind)}"


def unknown_architecture(name: str) -> str:
    whose = f"the unknown architecture {shown(name)}" if name else "its unnamed architecture"
    return f"whatever the code of {whose} does beyond its fields"


def missing(what: str, field: str) -> str:
    return f"its {what}, since the file gives no `{field}`"


def weights_in(form: str) -> str:
    return f"its weights in {form}; their shapes are tested in 16 bits"
