"""What an estimate assumes, and which of its parts no recorded launch confirms."""

from infercts.memory.architectures import CHECKED_ON_CPU
from infercts.memory.context import has_flash_kernel
from infercts.memory.estimate import Files
from infercts.memory.launch import Launch, backend_of
from infercts.memory.overhead import RECORDED_ARCHITECTURES, RECORDED_BUILD, is_cuda
from infercts.memory.units import TENSOR_TYPES


def assumptions(launch: Launch, is_fitted: bool) -> str:
    count = len(launch.devices)
    devices = "one CUDA card" if count == 1 and is_cuda(launch) else ", ".join(launch.devices)
    if count > 1 and not launch.split:
        devices += " with equal shares"
    if launch.integrated:
        devices += " sharing the host's memory"
    fit = "--fit on" if launch.fit else "--fit off"
    if launch.fit and not is_fitted:
        fit += ", with room for the launch as it stands"
    return f"llama-server b{RECORDED_BUILD}, {devices or 'no GPU'}, and {fit}"


def unverified(files: Files, launch: Launch) -> list[str]:
    parts = []
    for model in filter(None, (files.model, files.draft)):
        if model.shape.architecture in CHECKED_ON_CPU:
            parts.append(f"architecture {model.shape.architecture}, checked only on a CPU")
        elif model.shape.architecture not in RECORDED_ARCHITECTURES:
            parts.append(f"architecture {model.shape.architecture}, priced from its header alone")
        if strange := {weight.type for weight in model.header.weights} - TENSOR_TYPES.keys():
            parts += [f"tensor type {kind}, sized from the offsets" for kind in sorted(strange)]
        if launch.devices and not has_flash_kernel(model.shape):
            parts.append("a head size that CUDA has no flash attention for")
    if not launch.devices:
        parts.append("a launch with no GPU")
    if others := [device for device in launch.devices if backend_of(device) != "CUDA"]:
        parts.append(f"a backend other than CUDA ({others[0]})")
    if len(launch.devices) > 1:
        parts.append("several cards")
    if launch.integrated:
        parts.append("unified memory")
    if launch.expert_cache_mib:
        parts.append("the expert cache")
    if files.projector:
        parts.append("the projector's compute buffer")
    if launch.embeddings:
        parts.append("serving embeddings")
    return list(dict.fromkeys(parts))
