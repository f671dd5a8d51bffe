"""Lets vLLM's real Python package run with no card, and with few of its dependencies.

vLLM decides once what platform it is on, so each card needs a process of its own.
"""

import importlib.abc
import importlib.util
import os
import sys
from unittest.mock import MagicMock, patch

import torch

PEERS_VARIABLE = "INFERCTS_PEERS"  # a folder that holds the real packages
# What vLLM imports but does not use to choose or launch a kernel, and its compiled extensions.
UNUSED = {
    *("aiohttp", "av", "cbor2", "cv2", "huggingface_hub", "llguidance", "PIL", "prometheus_client"),
    *("pybase64", "safetensors", "soundfile", "soxr", "torchaudio", "torchcodec"),
    *("einops", "transformers", "uvloop", "xgrammar", "xxhash", "zmq"),
}
EXTENSIONS = (
    *("_C_stable_libtorch", "_moe_C_stable_libtorch", "_rocm_C", "third_party.pynvml"),
    *("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"),
)
OPERATORS = (
    *("_C::cooperative_topk", "_C::persistent_topk", "_C::top_k_per_row_decode"),
    *("_rocm_C::paged_attention", "_vllm_fa2_C::varlen_fwd", "_vllm_fa3_C::fwd"),
)


class MadeUpPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Any module of these packages imports, and has every attribute."""

    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, path=None, target=None):
        if {name, name.partition(".")[0]} & self._packages:
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def stand_in_for(arch, with_aiter=False):
    """Call this before vLLM is imported. `arch` is a target's, as in gfx950 or sm_120."""
    sys.path.append(os.environ[PEERS_VARIABLE])
    is_amd = arch.startswith("gfx")
    made_up = {*UNUSED, *(f"vllm.{name}" for name in EXTENSIONS), *["aiter"] * with_aiter}
    sys.meta_path.insert(0, MadeUpPackages(made_up))
    for name in OPERATORS:
        torch.library.define(name, "() -> ()")
    for question in "fp8", "block_fp8":  # which vLLM asks while it is imported
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{question}", lambda capability: True)
    amdsmi = sys.modules["amdsmi"] = MagicMock()
    amdsmi.amdsmi_get_processor_handles.return_value = [0] * is_amd
    amdsmi.amdsmi_get_gpu_asic_info.return_value = {"target_graphics_version": arch}
    nvml = importlib.import_module("vllm.third_party.pynvml")
    nvml.nvmlDeviceGetCount.return_value = int(not is_amd)
    if not is_amd:
        nvml.nvmlDeviceGetCudaComputeCapability.return_value = divmod(int(arch[3:]), 10)
    # Only while no card is visible does vLLM keep a Triton on that finds no driver.
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES=""):
        importlib.import_module("vllm.triton_utils")
