"""Asks vLLM which attention backend it would serve with on this card."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from msgspec import structs

from infercts.backends.peers.aiter_ops import attention as aiter_attention
from infercts.backends.peers.aiter_ops import flash as aiter_flash
from infercts.backends.peers.flashinfer_ops import attention as flashinfer_attention
from infercts.backends.peers.library import Adapter, entry
from infercts.backends.peers.vllm_ops import attention, flash, rocm

_PLATFORM = "vllm.platforms.current_platform"
_LAYER = "vllm.v1.attention.selector.AttentionSelectorConfig"
_NAMES = "vllm.v1.attention.backends.registry.AttentionBackendEnum"

# By vLLM's name: our backend that calls its kernels, and that backend's adapter.
_BACKENDS: dict[str, tuple[str, Callable[[], Adapter]]] = {
    "FLASH_ATTN": ("vllm-flash", lambda: flash.adapter(sinks=False)),
    "FLASHINFER": ("flashinfer", lambda: flashinfer_attention.ADAPTER),
    "TRITON_ATTN": ("vllm", lambda: attention.ADAPTER),
    "ROCM_ATTN": ("vllm-rocm", lambda: rocm.ADAPTER),
    "ROCM_AITER_FA": ("aiter-fa", lambda: aiter_flash.ADAPTER),
    "ROCM_AITER_UNIFIED_ATTN": ("aiter", lambda: aiter_attention.ADAPTER),
}
_USUAL_LAYER = {
    "head_size": 128,
    "dtype": torch.bfloat16,
    "kv_cache_dtype": "auto",
    "block_size": None,
}
# The features that can change its choice.
_FEATURES: dict[str, dict[str, Any]] = {
    "fp8-cache": {"kv_cache_dtype": "fp8"},
    "sinks": {"has_sink": True},
    "window": {"has_sliding_window": True},
}


def _chosen_for(**layer: Any) -> Any:
    """A member of vLLM's enumeration, whose value is the dotted name of a class."""
    # Else vLLM would try NVIDIA's download server, and its answer would depend on the network.
    offline = patch.dict(os.environ, VLLM_HAS_FLASHINFER_CUBIN="1")
    with offline, entry("vllm.config.set_current_vllm_config")(entry("vllm.config.VllmConfig")()):
        path = entry(_PLATFORM).get_attn_backend_cls(None, entry(_LAYER)(**_USUAL_LAYER | layer))
    if not path:
        raise RuntimeError("vLLM finds no GPU platform here, so it has no attention kernel")
    return entry(_NAMES)(path)


def default_attention() -> tuple[Adapter, dict[str, str]]:
    """The adapter for a usual layer, and for each feature that it leaves out, who serves that."""
    usual = _chosen_for()
    if usual.name not in _BACKENDS:
        raise RuntimeError(f"vLLM would serve with {usual.name}, which infercts cannot call")
    adapter, reasons = _BACKENDS[usual.name][1](), {}
    for feature, layer in _FEATURES.items():
        chosen = _chosen_for(**layer)
        if chosen != usual or feature in adapter.scope.without:
            reasons[feature] = f"vLLM serves {feature} with {_where_to_test(chosen.name, feature)}"
    without = tuple(dict.fromkeys([*adapter.scope.without, *reasons]))
    opt_in = adapter.scope.opt_in
    if _chosen_for(**_FEATURES["fp8-cache"]) != usual:
        opt_in = tuple(feature for feature in opt_in if feature != "fp8-queries")
    elif "fp8-queries" in opt_in and "fp8-cache" in reasons:
        reasons["fp8-cache"] = f"vLLM gives {usual.name} fp8 queries with an fp8 cache"
    scope = structs.replace(adapter.scope, without=without, opt_in=opt_in)
    return dataclasses.replace(adapter, calls=(usual.value, *adapter.calls), scope=scope), reasons


def _where_to_test(name: str, feature: str) -> str:
    if (name, feature) == ("FLASH_ATTN", "sinks"):
        return f"{name}, which --backend vllm-flash-sinks tests"
    if name in _BACKENDS and feature not in _BACKENDS[name][1]().scope.without:
        return f"{name}, which --backend {_BACKENDS[name][0]} tests"
    return f"{name}, in a way that no backend tests"
