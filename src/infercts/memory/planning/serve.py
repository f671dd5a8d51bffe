"""Serve profiles for a model that is not downloaded yet, from plain dicts."""

import math
import re
from collections.abc import Mapping
from typing import Any

from infercts.errors import InputError, unknown
from infercts.memory.estimate import Files
from infercts.memory.launch import ALL_LAYERS
from infercts.memory.model import Model
from infercts.memory.planning.intents import plan_intents
from infercts.memory.planning.profile import Profile
from infercts.memory.planning.search import Room
from infercts.memory.planning.typical import Geometry, typical_geometry, typical_header
from infercts.memory.shape import MAX_BLOCKS
from infercts.memory.units import GIB, token_count

_ENCODER_GIB = 1.1
# Of Llama 3.1 8B, as llama.cpp's tools/quantize/README.md gives them.
_BITS_PER_WEIGHT = {
    "F16": 16.0,
    "BF16": 16.0,
    "Q8_0": 8.5,
    "Q6_K": 6.56,
    "Q5_K_M": 5.7,
    "Q5_K_S": 5.57,
    "Q4_K_M": 4.89,
    "Q4_K_S": 4.67,
    "IQ4_XS": 4.46,
    "Q3_K_M": 4.0,
    "Q2_K": 3.16,
}
_DEVICES = {"rocm": "ROCm0", "vulkan": "Vulkan0", "metal": "MTL0", "sycl": "SYCL0"}
_UNIFIED_FAMILIES = re.compile("apple|gb10|spark|strix", re.IGNORECASE)


def compute_serve_profiles(
    system: Mapping[str, Any],
    model: Mapping[str, Any],
    serve_weights_gb: float | None = None,
    serve_quant: str | None = None,
) -> list[dict[str, Any]]:
    """Up to three launches that fit: `quality`, `balanced` and `speed`. GB means GiB."""
    vram = _number(system.get("gpu_vram_gb"), "gpu_vram_gb")
    if not vram:
        return []
    backend = str(system.get("backend") or "cuda").lower()
    unified = backend == "metal" or bool(_UNIFIED_FAMILIES.search(str(system.get("gpu_family"))))
    encoder = _ENCODER_GIB if model.get("is_multimodal") else 0
    room = Room(device=(vram - encoder) * GIB, unified=unified)

    weights_gib = _number(serve_weights_gb, "serve_weights_gb")
    usual = (serve_quant or "Q4_K_M").strip().upper()
    parameters = _parameters(model.get("parameter_count"), "parameter_count")
    if not parameters and not weights_gib:
        raise InputError("the model needs a parameter_count, such as '8B'")
    parameters = parameters or weights_gib * GIB * 8 / _bits(usual)
    active = _parameters(model.get("active_parameters"), "active_parameters")
    geometry, assumed = _geometry(model, parameters)

    def profile(quant: str) -> Profile:
        size = weights_gib * GIB or parameters * _bits(quant) / 8
        header = typical_header(
            str(model.get("name", "the model")), geometry, parameters, active, size
        )
        device = _DEVICES.get(backend, "CUDA0")
        return Profile(files=Files(Model(header)), model_file="", quant=quant, devices=(device,))

    is_fixed = bool(serve_quant or weights_gib)
    finer = [] if is_fixed else [profile("Q6_K"), profile("Q5_K_M")]
    coarser = [] if is_fixed else [profile("Q3_K_M")]
    # The result names no microbatch and no slots, so both stay at the server's defaults.
    plans = plan_intents(finer, profile(usual), coarser, lambda lean: [lean], room)
    distinct: dict[object, dict[str, Any]] = {}
    for key, plan in plans.items():
        chosen, window = plan.profile, plan.decision.window
        result = {
            "key": key,
            "quant": serve_quant or chosen.quant,
            "ctx": window,
            "cache_type": chosen.usable_cache,
            "n_gpu_layers": ALL_LAYERS,
            "n_cpu_moe": chosen.spill.experts,
            "offloads": plan.decision.spilled,
            "est_vram_gb": math.floor(room.device_use(plan.estimate) / GIB * 1000) / 1000,
            "assumed": {name: getattr(geometry, name) for name in assumed},
        }
        if unified:  # the prompt cache would take from the same pool
            result["cache_ram_mib"] = 0
        distinct.setdefault((chosen.quant, window, chosen.usable_cache), result)
    return list(distinct.values())


def _geometry(model: Mapping[str, Any], parameters: float) -> tuple[Geometry, list[str]]:
    """With the names of the figures that had to be assumed."""
    typical = typical_geometry(parameters, bool(model.get("is_moe")))
    given, assumed = {}, []
    for name, usual in typical._asdict().items():
        if usual and (value := model.get(name)):
            count = token_count(str(value).removesuffix(".0"))
            if not count or (name == "num_hidden_layers" and count > MAX_BLOCKS):
                raise InputError(f"{name} is {value!r}, which is no usable count")
            given[name] = count
        elif usual:
            assumed.append(name)
    return typical._replace(**given), assumed


def _bits(quant: str) -> float:
    if quant not in _BITS_PER_WEIGHT:
        raise InputError(f"give serve_weights_gb too: {unknown('quant', quant, _BITS_PER_WEIGHT)}")
    return _BITS_PER_WEIGHT[quant]


def _number(value: Any, name: str) -> float:
    try:
        number = float(value or 0)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{name} is {value!r}, which is no number")
    return max(number, 0)


def _parameters(value: Any, name: str) -> float:
    """`35B`, `8x7B`, `135M` or a number, which counts billions if it is small."""
    found = re.fullmatch(
        r"(?:(\d+)x)?(\d+\.?\d*(?:e\+?\d+)?) ?([kmbt]?)", str(value or 0).strip().lower()
    )
    if not found:
        raise InputError(f"{name} is {value!r}, where '35B' or '135M' was expected")
    count = int(found[1] or 1) * float(found[2])
    return (
        count * {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12, "": 1e9 if count < 1e4 else 1}[found[3]]
    )
