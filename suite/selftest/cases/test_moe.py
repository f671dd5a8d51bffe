"""The oracles of routing and experts agree with `transformers`, and their bounds are right."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from infercts import Experts, Glu, Routing, Scope
from infercts.backends import Backend
from infercts.backends.plain import moe as plain
from infercts.backends.scopes import read_scopes
from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.rig import CaseFailure, Rig
from infercts.protocol import Condition
from infercts.targets import target_named
from reference.quantized import Quantizer
from suite.common.case import PLAIN, Context
from suite.common.operation import check
from suite.moe.case import FORMATS, GLUS, ExpertsCase
from suite.moe.operations import EXPERTS
from suite.moe.problem import Problem, answer, arithmetic, judge_experts
from suite.moe.routing import judge_route
from suite.naming import named
from suite.selftest.backends.rounding_experts import Pipeline

pytestmark = pytest.mark.selftest

_E, _K, _H, _I = 16, 4, 48, 40
# By model: its classes' prefix, its router's class, and what the suite calls its arithmetic.
MODELS = {
    "qwen3_moe": ("Qwen3Moe", "TopKRouter", Routing("softmax", False), "swiglu"),
    "gpt_oss": ("GptOss", "TopKRouter", Routing("softmax", True), "gpt-oss-glu"),
    "deepseek_v3": ("DeepseekV3", "TopkRouter", Routing("sigmoid", True, 2.5, 4, 2), "swiglu"),
    "deepseek_v4": ("DeepseekV4", "TopKRouter", Routing("sqrt-softplus", True, 2.5), "clamped-glu"),
}


def built_by_transformers(model, part):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    prefix, _, routing, glu = MODELS[model]
    config = SimpleNamespace(
        **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], _E),
        **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], _I),
        num_experts_per_tok=_K,
        hidden_size=_H,
        hidden_act="silu",
        scoring_func="sqrtsoftplus",
        norm_topk_prob=routing.renormalize,
        routed_scaling_factor=routing.scale,
        n_group=routing.groups,
        topk_group=routing.kept_groups,
        swiglu_alpha=GLUS[glu][0],
        swiglu_limit=GLUS[glu][2],
        _experts_implementation="eager",
    )
    built = getattr(module, prefix + part)(config).requires_grad_(False)
    torch.manual_seed(0)
    for tensor in *built.parameters(), *built.buffers():
        tensor.normal_(std=0.3)
    return built


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_router_of_transformers_is_accepted(model):
    router, routing = built_by_transformers(model, MODELS[model][1]), MODELS[model][2]
    logits, weights, ids = router(torch.randn(50, _H))
    bias = getattr(router, "e_score_correction_bias", None)
    assert judge_route(logits, bias, ids, weights, routing) > 0
    with pytest.raises(Mismatch, match="weights"):
        judge_route(logits, bias, ids, weights * (1 + 1e-4), routing)
    with pytest.raises(Mismatch, match="token"):
        judge_route(logits, bias, ids.roll(1, 0), weights, routing)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_experts_equal_those_of_transformers(model):
    own, glu = built_by_transformers(model, "Experts").double(), Glu(*GLUS[MODELS[model][3]])
    layer = Experts(own.gate_up_proj, own.down_proj, glu=glu)
    if model == "gpt_oss":  # transposed, and with gate and up alternately
        order = torch.arange(2 * _I).view(_I, 2).T.flatten()
        biases = own.gate_up_proj_bias[:, order], own.down_proj_bias
        layer = Experts(own.gate_up_proj.mT[:, order], own.down_proj.mT, *biases, glu)
    x, (weights, ids) = 4 * torch.randn(50, _H).double(), torch.rand(50, _E).double().topk(_K)
    want, _ = answer(x, layer, ids, weights, arithmetic(layer, torch.bfloat16, ()))
    torch.testing.assert_close(own(x, ids, weights), want, rtol=1e-12, atol=1e-12)


def problem_of(case, roundings=()):
    context = Context(None, Scope(roundings=roundings), target_named("sm90"))
    return Problem(case.settled(context), 0, context)


@pytest.mark.parametrize("glu", list(GLUS)[:3])
@pytest.mark.parametrize("format", FORMATS)
def test_answer_on_the_lattice_is_the_oracles(format, glu):
    own = problem_of(ExpertsCase(format=format, glu=GLUS[glu], bias=True, width=75))
    how = arithmetic(own.layer, torch.bfloat16, ())
    want, _ = answer(own.x, own.layer, own.choices.among_live, own.weights, how)
    torch.testing.assert_close(own.want, want, rtol=0, atol=1e-9)
    assert own.bound.median() < want.abs().median() / 10


def rig_around(rig, implementation):
    backend = Backend("own", implementation, read_scopes("own", implementation), None, {}, (), {})
    setup = replace(rig.setup, backend=backend, without=frozenset({Condition.GRAPH}))
    own = Rig(replace(setup, triton_operations=set(), target=target_named("sm90")), rig.case_id)
    own.device = torch.device("cpu")
    return own


PIPELINES = {
    "bf16": ("16-bit", Pipeline(rounds=True)),
    "bf16-weighs-h": ("16-bit", Pipeline(rounds=True, weighs_h=True)),
    "fp8-unpacked": ("fp8-block", Pipeline(rounds=True)),
    "fp8-group": ("fp8-block", Pipeline(Quantizer("fp8-group"), rounds=True, truncates=True)),
    "fp8-group-ue8m0": ("fp8-block", Pipeline(Quantizer("fp8-group", power_of_two=True))),
    "fp8-fnuz": ("fp8-block", Pipeline(Quantizer("fp8-group", fnuz=True, limit=224))),
    "fp8-row": ("fp8-row", Pipeline(Quantizer("fp8-row"), weighs_h=True)),
    "fp8-static": ("fp8-tensor", Pipeline(Quantizer("fp8-tensor"), rounds=True)),
    "mxfp4-by-mxfp8": ("mxfp4", Pipeline(Quantizer("mxfp8"), rounds=True)),
    "mxfp4": ("mxfp4", Pipeline(Quantizer("mxfp4"), rounds=True)),
    "mxfp4-nearest": ("mxfp4", Pipeline(Quantizer("mxfp4", mxfp4_rule="nearest"))),
    "nvfp4": ("nvfp4", Pipeline(Quantizer("nvfp4"), rounds=True)),
    "nvfp4-unpacked": ("nvfp4", Pipeline(rounds=True)),
}


@pytest.mark.parametrize("pattern", ["lattice", "climbing", "selector", "normal"])
@named("legal", PIPELINES)
def test_legal_roundings_pass(rig, legal, pattern):
    format, pipeline = legal
    own, case = rig_around(rig, pipeline), ExpertsCase(format=format, pattern=pattern, off=PLAIN)
    check(own, EXPERTS, case.but(tokens=12, chosen=3, glu=GLUS["gpt-oss-glu"], bias=True))
    check(own, EXPERTS, case.but(tokens=12, chosen=1, dtype="float16"))
    assert own.bound_used is not None


@pytest.mark.parametrize("name", ["fp8-group", "fp8-row", "mxfp4-by-mxfp8", "mxfp4", "nvfp4"])
def test_quantizing_without_declaring_it_fails(rig, name):
    format, pipeline = PIPELINES[name]
    silent = rig_around(rig, SimpleNamespace(experts=pipeline.experts))
    with pytest.raises(CaseFailure, match="out of bounds"):
        check(silent, EXPERTS, ExpertsCase(format=format, pattern="selector", off=PLAIN))


@pytest.mark.parametrize("name", ["bf16", "fp8-group", "mxfp4"])
def test_dense_input_shows_two_tokens_that_change_places(name):
    format, pipeline = PIPELINES[name]
    roundings = pipeline.supports["experts"].roundings
    own = problem_of(ExpertsCase(format=format, pattern="normal", live=4), roundings)
    out, operands = torch.empty_like(own.x), (own.x, own.layer, own.choices.ids, own.weights)
    pipeline.experts(*operands, out)
    assert judge_experts(*operands, out, roundings) > 0.05
    with pytest.raises(Mismatch):
        judge_experts(*operands, out[[1, 0, *range(2, len(out))]], roundings)


@pytest.mark.parametrize("pattern", ["lattice", "selector"])
def test_grouped_matmul_of_the_torch_backend(rig, pattern):
    """It is otherwise chosen only on a GPU."""

    def experts(x, layer, ids, weights, out):
        out.copy_(plain.grouped(x, layer, ids.long(), weights))

    case = ExpertsCase(pattern=pattern, bias=True, dropped=True)
    try:
        torch._grouped_mm(*torch.ones(2, 1, 8, 8).bfloat16())
    except (AttributeError, RuntimeError):
        pytest.skip("this torch has no grouped matmul for a CPU")
    check(rig_around(rig, SimpleNamespace(experts=experts)), EXPERTS, case)
