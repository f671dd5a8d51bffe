"""vLLM's Triton writers of the indexer's fp8 cache as a backend, for the interpreter."""

import sys
from types import SimpleNamespace

from infercts.backends.peers.vllm_ops import writers
from infercts.targets import target_named
from suite.selftest.peers.stand_ins import stand_in_for

stand_in_for("sm_89")  # which has fp8, and no dependent launch
# That module needs CUTLASS, and only cards newer than Hopper use it.
sys.modules["vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"] = SimpleNamespace(
    fused_q_cutedsl=None, is_fused_q_cutedsl_supported=lambda *_, **__: False
)
supports = {it.function.__name__: it.scope for it in writers.adapters(target_named("sm90"))}
indexer_k_store, indexer_q_quantize = writers.indexer_k_store, writers.indexer_q_quantize
