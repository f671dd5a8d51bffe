"""What the builtin router and experts promise beyond the contract."""

from dataclasses import replace

import pytest
import torch

from infercts import Experts, Glu, Planning, Quantized, Routing, Scope
from infercts.errors import InputError
from infercts.targets import all_targets, target_named
from suite.common.case import PLAIN, Context
from suite.common.operation import check
from suite.moe.case import ExpertsCase
from suite.moe.operations import EXPERTS
from suite.moe.problem import Problem, judge_experts
from suite.naming import named

pytestmark = pytest.mark.selftest


@pytest.fixture
def builtin(kernels):
    from infercts.backends import builtin

    return builtin


def half(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def mxfp4(rows, columns):
    return Quantized(
        ints(2, rows, columns // 2).byte(), ints(2, rows, columns // 32).byte(), "mxfp4"
    )


def planning(target="sm90"):
    return Planning(target_named(target), lambda shape, dtype: torch.empty(shape, dtype=dtype))


LAYER = Experts(half(2, 64, 96), half(2, 96, 32))
FP4 = Experts(mxfp4(64, 96), mxfp4(96, 32))
MXFP8 = [
    replace(m, values=half(*m.shape).to(torch.float8_e4m3fn), format="mxfp8")
    for m in (FP4.gate_up, FP4.down)
]
BAD_EXPERTS = {
    "x must have dtype": {"x": half(3, 96).float()},
    "gate_up has hidden = 96, but x has 64": {"x": half(3, 64)},
    "ids must have dtype": {"ids": ints(3, 2).long()},
    "weights has chosen = 1": {"weights": torch.zeros(3, 1)},
    "chosen experts must be": {"ids": ints(3, 0)},
    "out must have dtype": {"out": half(3, 96).half()},
    "layer must be a": {"layer": (LAYER.gate_up, LAYER.down)},
    "needs twice that": {"layer": replace(LAYER, down=half(2, 96, 64))},
    "down has experts = 3": {"layer": replace(LAYER, down=half(3, 96, 32))},
    "differ in format": {"layer": replace(LAYER, down=FP4.down)},
    "cannot be in mxfp8": {"layer": Experts(*MXFP8)},
    "down.scales has shape": {
        "layer": replace(FP4, down=replace(FP4.down, scales=FP4.gate_up.scales))
    },
    "gate_up_bias has twice the width = 32": {"layer": replace(LAYER, gate_up_bias=half(2, 32))},
    "down_bias is torch.float16": {"layer": replace(LAYER, down_bias=half(2, 96).half())},
    "expert_map must have dtype": {"layer": replace(LAYER, expert_map=ints(4).bool())},
    "two scales": {"layer": replace(LAYER, input_scales=torch.ones(1))},
    "glu.limit must be": {"layer": replace(LAYER, glu=Glu(limit=0.0))},
    "glu.alpha must be": {"layer": replace(LAYER, glu=Glu(alpha=float("nan")))},
    "step must come from plan_experts": {"step": object()},
}
SOFTMAX = Routing("softmax", renormalize=True)
BAD_ROUTING = {
    "logits must have shape": {"logits": torch.zeros(8)},
    "the most is 4096": {"logits": torch.zeros(3, 4097)},
    "bias has experts = 7": {"bias": torch.zeros(7)},
    "bias must have dtype": {"bias": half(8)},
    "did you mean 'sqrt-softplus'": {"routing": replace(SOFTMAX, score="sqrtsoftplus")},
    "do not make 3 equal groups": {"routing": replace(SOFTMAX, groups=3)},
    "cannot keep 3 of 2": {"routing": replace(SOFTMAX, groups=2, kept_groups=3)},
    "cannot choose 2 of the 1": {"routing": replace(SOFTMAX, groups=8)},
    "at least two": {"bias": torch.zeros(8), "routing": replace(SOFTMAX, groups=8, kept_groups=4)},
    "padding must have dtype": {"routing": replace(SOFTMAX, padding=ints(3))},
    "scale must be a finite": {"routing": replace(SOFTMAX, scale=None)},
}


@pytest.mark.parametrize("message", BAD_EXPERTS)
def test_bad_input_to_experts_is_named(builtin, message):
    good = {"x": half(3, 96), "layer": LAYER, "ids": ints(3, 2), "weights": torch.zeros(3, 2)}
    with pytest.raises(InputError, match=message):
        builtin.experts(**good | {"out": half(3, 96)} | BAD_EXPERTS[message])


@pytest.mark.parametrize("message", BAD_ROUTING)
def test_bad_input_to_the_router_is_named(builtin, message):
    good = {"logits": torch.zeros(3, 8), "bias": None, "ids": ints(3, 2), "routing": SOFTMAX}
    with pytest.raises(InputError, match=message):
        builtin.route(**good | {"weights": torch.zeros(3, 2)} | BAD_ROUTING[message])


@named(
    "misuse",
    {
        "other-shapes": (LAYER, half(4, 96), "for these shapes"),
        "other-alignment": (LAYER, half(3, 97)[:, 1:], "and alignment"),
        "not-packed": (FP4, half(3, 96), "must come from pack_experts"),
    },
)
def test_plan_serves_only_what_it_was_made_for(builtin, misuse):
    layer, x, message = misuse
    plan, shape = builtin.plan_experts(half(3, 96), layer, ints(3, 2), planning()), (len(x), 2)
    with pytest.raises(InputError, match=message):
        builtin.experts(x, layer, ints(*shape), torch.zeros(shape), half(*x.shape), plan)


@pytest.mark.parametrize("format", ["16-bit", "nvfp4"])
def test_experts_run_with_no_plan_and_no_packing(builtin, rig, format):
    context = Context(None, Scope(), rig.target)
    case = ExpertsCase(format=format, pattern="normal", experts=2, tokens=3, hidden=64, width=32)
    own = Problem(case.settled(context), 0, context)

    def moved(value):
        if isinstance(value, Experts | Quantized):
            return replace(value, **{name: moved(x) for name, x in vars(value).items()})
        return value.to(rig.device) if isinstance(value, torch.Tensor) else value

    operands, out = (own.x, own.layer, own.choices.ids, own.weights), moved(own.x).clone()
    builtin.experts(*map(moved, operands), out)
    assert judge_experts(*operands, out.cpu(), ()) > 0


@pytest.mark.parametrize("pattern", ["selector", "lattice"])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_unpacking_is_exact_and_leaves_activations_alone(rig_with, format, pattern):
    """So it passes with none of the roundings that the builtin declares for other cards."""
    rig = rig_with("builtin", target=target_named("sm90"))
    rig.setup.backend.scopes["experts"] = Scope()
    case = ExpertsCase(format=format, pattern=pattern, tokens=40, experts=2, chosen=1, off=PLAIN)
    check(rig, EXPERTS, case.but(subnormal_scales=True))


@named("target", all_targets())
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_fp4_instructions_are_asked_for_where_they_exist(builtin, rig, format, target):
    """The compile cases then fail if Triton falls back from them."""
    context = Context(None, Scope(), target)
    own = Problem(ExpertsCase(format=format).settled(context), 0, context)
    plan = builtin.plan_experts(own.x, own.layer, own.choices.ids, planning(target.name))
    has_nvfp4 = target.name == "sm120" and (
        not rig.machine.card or rig.machine.card.target.arch == target.arch
    )
    is_native = target.fp4_dot == "scaled" if format == "mxfp4" else has_nvfp4
    assert plan.kind == ("scaled" if is_native else "unpacked")
