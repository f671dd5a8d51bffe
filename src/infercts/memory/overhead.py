"""What a launch needs on a device beyond its logged buffers, and how sure that is."""

from infercts.memory.context import Context
from infercts.memory.launch import Launch, backend_of
from infercts.memory.model import Model
from infercts.memory.units import MIB

# The first three are rounded up from nvidia-smi's figures for 13 launches on an H100.
IDLE_RUNTIME = 600 * MIB
_FIRST_PROMPT = 24 * MIB
_BLAS_WORKSPACE = 112 * MIB
# rocm-smi showed about 1,230 MiB beyond the buffers on an MI355X, of which 34 is scratch.
_ROCM_IDLE_RUNTIME = 1200 * MIB
_MOST_IN_SMALL_HOLES = 256 * MIB
_UNVERIFIED = 128 * MIB

RECORDED_BUILD = 11368
RECORDED_ARCHITECTURES = (
    "deepseek2",
    "gemma3",
    "glm4moe",
    "gpt-oss",
    "granitehybrid",
    "llama",
    "nemotron_h_moe",
    "phi3",
    "qwen3",
    "qwen35",
    "qwen35moe",
    "qwen3moe",
    "qwen4exp",
)


def idle_runtime(device: str) -> int:
    return _ROCM_IDLE_RUNTIME if backend_of(device) == "ROCm" else IDLE_RUNTIME


def scratch(model: Model, context: Context) -> int:
    """One context's pool, which grows once prompts arrive: kernels convert their inputs there."""
    size = _FIRST_PROMPT + model.converted_row * context.microbatch
    if model.has_experts or model.has_float_matrices or not context.flash_attention:
        size += _BLAS_WORKSPACE
    if not context.flash_attention:  # the scores, in f16, once the cache is full
        heads = max(layer.heads for layer in model.shape.layer_kinds)
        size += 2 * heads * context.microbatch * context.cells
    return size


def compute_allowance(most_live: int, largest_staged: int) -> int:
    """The compute buffer if its holes fall badly.

    Their places depend on how full the cache is, and llama.cpp enlarges the buffer when a later
    graph needs more. Unlike the buffer itself, this never shrinks as the context grows.
    """
    return most_live + largest_staged + min(most_live // 2, _MOST_IN_SMALL_HOLES)


def doubt(model: Model, device: str, allowance: int) -> int:
    """A further margin where no recorded launch confirms the graph."""
    is_recorded = (
        model.shape.architecture in RECORDED_ARCHITECTURES and backend_of(device) == "CUDA"
    )
    return 0 if is_recorded else _UNVERIFIED + allowance // 4


def projector_margin(compute: int) -> int:
    return _UNVERIFIED + compute // 4


def is_cuda(launch: Launch) -> bool:
    return all(device.startswith("CUDA") for device in launch.devices)
