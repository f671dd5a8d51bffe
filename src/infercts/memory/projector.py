"""A multimodal projector: its weights, and its encoder's graph over the warm-up image."""

import math

from msgspec import Struct

from infercts.errors import InputError
from infercts.memory.header import Header
from infercts.memory.shape import Shape
from infercts.memory.units import FLOAT

# Patches of the image that llama.cpp warms up with, where that is not the header's image size.
_WARM_UP_PATCHES = {
    **dict.fromkeys(("qwen2vl_merger", "qwen2.5vl_merger", "qwen3vl_merger", "glm4v"), 92 * 92),
    "gemma4v": 48 * 48,
}
_COLOURS = 3


class Projector(Struct, frozen=True):
    weights: int
    compute: int
    host_compute: int = 0


def projector_of(header: Header) -> Projector:
    if header.architecture != "clip":
        raise InputError(f"{header.file}: it is a {header.architecture} model, not a projector")
    vision = {
        key.removeprefix("vision."): value
        for key, value in header.metadata.items()
        if key.startswith("vision.")
    }
    if not vision.get("block_count"):  # audio alone
        return Projector(header.weight_bytes, 0)
    shape = Shape(header.file, "clip.vision", vision)
    patch = shape.required("patch_size")
    kind = str(vision.get("projector_type") or header.metadata.get("projector_type"))
    patches = _WARM_UP_PATCHES.get(kind) or math.ceil(shape.required("image_size") / patch) ** 2
    is_gated = any(".ffn_gate" in weight.name for weight in header.weights)
    feed_forward = (3 if is_gated else 1) * shape.count("feed_forward_length")
    # The residual and its norm, beside the feed-forward's tensors or else attention's.
    widest = 2 * shape.embedding + max(feed_forward, 4 * shape.embedding)
    image = FLOAT * _COLOURS * patches * patch * patch
    return Projector(header.weight_bytes, FLOAT * patches * widest + image, image)
