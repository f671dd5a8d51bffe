"""vLLM's ROCM_ATTN as a backend for Triton's interpreter, with its HIP kernel switched off."""

import importlib

from infercts.backends.peers.vllm_ops import rocm
from suite.selftest.peers.stand_ins import stand_in_for

stand_in_for("gfx950")
importlib.import_module("vllm.platforms.rocm").use_rocm_custom_paged_attention = lambda *_: False

supports = {"paged_attention": rocm.ADAPTER.scope}
paged_attention, plan_attention = rocm.paged_attention, rocm.plan_attention
pack_kv_cache = rocm.pack_kv_cache
