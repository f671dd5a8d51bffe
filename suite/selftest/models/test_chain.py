"""The chained case: it passes on right kernels, and names the operation that goes wrong."""

import sys
from types import ModuleType

import pytest
import torch

from infercts import Limit, Scope
from infercts.backends import plain
from infercts.harness.cases.rig import CaseFailure
from infercts.protocol import OPERATIONS
from infercts.results.records import Outcome
from suite.models.chain.layers import chain_of
from suite.models.chain.running import check_chain
from suite.naming import named
from suite.selftest.models.configs import BLOCK_FP8, SMALL

pytestmark = pytest.mark.selftest
_LLAMA = SMALL["llama"] | {"sconv_kernel_size": None}
MODELS = SMALL | {
    "nvfp4": SMALL["qwen"] | {"quantization_config": {"quant_algo": "NVFP4"}},
    "static": _LLAMA | {"quantization_config": {"quant_algo": "FP8", "kv_cache_scheme": "FP8"}},
    "unfused": _LLAMA | {"quantization_config": BLOCK_FP8 | {"ignore": ["v_proj"]}},
    "gemma": _LLAMA | {"model_type": "gemma4_text", "sliding_window": 9, "num_hidden_layers": 6},
    "chunked": _LLAMA | {"model_type": "llama4_text", "attention_chunk_size": 300},
    "unknown-kernels": _LLAMA
    | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*E-", "n_routed_experts": 8}
    | {"num_experts_per_tok": 2, "mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 16},
}
# For each operation in a chain: a model that has it, and the place of an argument that it writes.
WRITES = {
    "add_rms_norm": ("gpt-oss", 3),
    "scaled_matmul": ("gpt-oss", 3),
    "rope": ("gpt-oss", 1),
    "kv_store": ("gpt-oss", 3),
    "paged_attention": ("gpt-oss", 3),
    "route": ("gpt-oss", 3),
    "experts": ("gpt-oss", 4),
    "top_k_top_p": ("gpt-oss", 0),
    "causal_conv": ("qwen", 3),
    "delta_rule": ("qwen", 5),
    "gated_norm": ("qwen", 3),
    "gated_activation": ("qwen", 1),
    "gated_add": ("qwen", 3),
    "latent_attention": ("deepseek-v3", 2),
    "quantize": ("deepseek-v32", 1),
    "latent_store": ("deepseek-v32", 1),
    "indexer_k_store": ("deepseek-v32", 5),
    "indexer_q_quantize": ("deepseek-v32", 5),
    "indexer_layer": ("deepseek-v32", 3),
    "sparse_attention": ("deepseek-v32", 2),
}


@pytest.fixture
def torch_with(rig_with, monkeypatch):
    """A rig around the backend `torch` with some attributes changed."""

    def make(**changes):
        backend = ModuleType("changed_backend")
        vars(backend).update({name: getattr(plain, name) for name in plain.__all__} | changes)
        monkeypatch.setitem(sys.modules, backend.__name__, backend)
        rig = rig_with(backend.__name__)
        rig.diagnoses = False
        return rig

    return make


@named("fields", MODELS)
def test_right_kernels_pass(rig_with, model, fields, monkeypatch):
    monkeypatch.setattr(pytest, "skip", pytest.fail)
    rig = rig_with("torch")
    check_chain(rig, model(fields))
    assert rig.bound_used > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v32", "qwen"])
def test_builtin_kernels_pass(rig_with, model, name, monkeypatch):
    monkeypatch.setattr(pytest, "skip", pytest.fail)
    check_chain(rig_with("builtin", graph=True), model(SMALL[name]))


def test_every_call_is_judged_and_names_its_sizes(rig_with, model):
    chains = (chain_of(rig_with("torch"), model(fields)) for fields in SMALL.values())
    calls = [link for chain in chains for link in chain.links if link.operation]
    assert {link.operation for link in calls} == WRITES.keys()
    for link in calls:
        contract = OPERATIONS[link.operation]
        assert link.judge
        assert link.needs.sizes.keys() >= {*contract.sizes}
        assert {*link.needs.features} <= {*contract.features, *contract.opt_in, "strided-io"}


@pytest.mark.parametrize("operation", WRITES)
def test_an_output_out_of_order_is_blamed_on_its_operation(torch_with, model, operation):
    name, place = WRITES[operation]

    def faulty(*arguments, **keywords):
        getattr(plain, operation)(*arguments, **keywords)
        written = arguments[place]
        written = written if torch.is_tensor(written) else written.values
        written = written.view(torch.uint8) if written.element_size() == 1 else written
        written.copy_(written.roll(1, 0))

    rig = torch_with(**{operation: faulty})
    with pytest.raises(CaseFailure, match=f"That was {operation}, as "):
        check_chain(rig, model(SMALL[name]))
    assert rig.operation == operation


def test_scratch_that_two_operations_share_is_caught(torch_with, model):
    """Each is right when called alone, as the families' own cases call it."""
    scratch = {}

    def route(logits, bias, ids, weights, routing):
        plain.route(logits, bias, ids, weights, routing)
        scratch["sums"] = weights.sum(1, keepdim=True)

    def experts(x, layer, ids, weights, out):
        plain.experts(x, layer, ids, weights, out)
        out += scratch.pop("sums", 0)  # which it takes to be zero

    with pytest.raises(CaseFailure, match="That was experts, as experts in the layer experts"):
        check_chain(torch_with(route=route, experts=experts), model(SMALL["gpt-oss"]))


def test_a_call_outside_the_scope_skips_the_chain(torch_with, model):
    rig = torch_with(supports=plain.supports | {"rope": Scope(sizes={"heads": Limit(most=4)})})
    with pytest.raises(pytest.skip.Exception, match="rope leaves out heads 8"):
        check_chain(rig, model(SMALL["gpt-oss"]))
    assert rig.skipped_as is Outcome.OUT_OF_SCOPE
