"""What the builtin kernels promise beyond the contract: clear errors, and steps that are static."""

import dataclasses

import pytest
import torch

from infercts import AttentionBatch, Planning, SconvBatch, SconvStream, Scoring
from infercts.harness.cases.machine import this_machine
from infercts.harness.cases.memory import Buffer, Layout
from infercts.harness.cases.stage import Stage
from infercts.kernels.attention.plan import Plan, Scratch
from infercts.protocol import Condition
from infercts.protocol.conditions import DEFAULT_CONDITIONS
from suite.attention.case import AttentionCase
from suite.attention.operations import ATTENTION
from suite.common.operation import context_of
from suite.naming import named

pytestmark = pytest.mark.selftest


@pytest.fixture
def builtin(rig_with):
    return rig_with("builtin").backend


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device=this_machine().device)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


def scratch(rows):
    return Scratch.allocate(lambda shape, dtype: zeros(*shape, dtype=dtype), rows, 4, 16, 32)


def call(operation, arguments, changes):
    """With `changes` made to the arguments, or to the fields of those that are records."""
    for name, value in arguments.items():
        if dataclasses.is_dataclass(value):
            own = {field: changes[field] for field in vars(value) if field in changes}
            arguments[name] = dataclasses.replace(value, **own)
    operation(*(changes.get(name, value) for name, value in arguments.items()))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"q": zeros(2, 128)}, r"q must have shape \[tokens, query heads, K head size\]"),
        (lambda: {"q": [1.0]}, "q must be a tensor, not list"),
        (lambda: {"q": zeros(2, 4, 32).float()}, "q must have dtype .* not torch.float32"),
        (lambda: {"k_cache": zeros(3, 16, 2, 64)}, "k_cache has K head size = 64, but q has 32"),
        (lambda: {"v_cache": zeros(3, 16, 2, 32).half()}, "v_cache must have dtype torch.bfloat16"),
        (lambda: {"out": zeros(3, 4, 32)}, "out has tokens = 3, but q has 2"),
        (lambda: {"out": zeros(2, 4, 32).to("meta")}, "out is on meta"),
        (lambda: {"q": zeros(2, 3, 32), "out": zeros(2, 3, 32)}, "3 heads are not a multiple"),
        (lambda: {"seq_lens": ints(2).long()}, "seq_lens must have dtype torch.int32"),
        (lambda: {"query_start_loc": ints(2)}, "2 requests need 3"),
        (lambda: {"max_query_len": -1}, "max_query_len must be"),
        (lambda: {"window": 0}, "window must be an integer of at least 1"),
        (lambda: {"chunk": 0}, "chunk must be an integer of at least 1"),
        (lambda: {"window": 5, "chunk": 16}, "a window or a chunk, not both"),
        (
            lambda: {"q": zeros(2, 4, 32).to(torch.float8_e4m3fn)},
            "k_cache must have dtype .*8_e4m3",
        ),
        (lambda: {"q_descale": 0.5}, "q_descale must be a tensor of one element"),
        (lambda: {"softcap": 0.0}, "softcap must be a positive number, or None"),
        (lambda: {"scale": float("nan")}, "scale must be a finite number"),
        (lambda: {"sinks": zeros(2).float()}, "sinks has query heads = 2"),
        (lambda: {"k_descale": zeros(2).float()}, "k_descale must be a tensor of one element"),
        (lambda: {"step": Plan(scratch=scratch(1))}, "scratch for 1 tokens"),
        (lambda: {"step": 16}, "step must be None or come from plan_attention"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_attention_input(builtin, changes, cause):
    arguments = {
        "q": zeros(2, 4, 32),
        "k_cache": zeros(3, 16, 2, 32),
        "v_cache": zeros(3, 16, 2, 32),
        "out": zeros(2, 4, 32),
        "batch": AttentionBatch(ints(3), ints(2), ints(2, 1), 1, 1),
        "scoring": Scoring(1.0),
        "step": None,
    }
    with pytest.raises(ValueError, match=cause):
        call(builtin.paged_attention, arguments, changes())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"weight": zeros(8, 4)}, "weight has channels = 8, but x has 16"),
        (lambda: {"weight": zeros(16, 5)}, "5 taps"),
        (lambda: {"state": zeros(3, 2, 4, 16).half()}, "state must have dtype torch.bfloat16"),
        (lambda: {"positions": ints(3)}, "positions has tokens = 3"),
        (lambda: {"width": 4}, "16 channels, but the state has 2 heads of width 4"),
        (lambda: {"offset": 9}, "ends at column 17"),
        (lambda: {"activation": "gelu"}, "activation must be 'silu' or None"),
        (lambda: dict.fromkeys(["x", "out"], zeros(2, 16)), "out cannot be x"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_convolution_input(builtin, changes, cause):
    arguments = {
        "x": zeros(2, 16),
        "weight": zeros(16, 4),
        "state": zeros(3, 2, 4, 16),
        "out": zeros(2, 16),
        "batch": SconvBatch(ints(2), ints(1, 1), ints(2).long(), ints(2), ints(2)),
        "stream": SconvStream(0, 8),
    }
    with pytest.raises(ValueError, match=cause):
        call(builtin.sconv, arguments, changes())


def make_step(rig, **fields):
    context = context_of(rig, ATTENTION.name)
    case = AttentionCase(**fields).settled(context)
    stage = Stage(DEFAULT_CONDITIONS - {Condition.HUGE_OFFSETS, Condition.PADDING}, rig.device, 0)
    (step,) = ATTENTION.steps_of(case, 0, context)(stage)
    return step


@pytest.mark.silicon
@named("splits", {"one-pass": 1, "policy": None})
def test_step_allocates_nothing(rig_with, splits):
    step = make_step(rig_with("builtin"), requests=((1, 900),), sinks=True, splits=splits)
    plan = step.plan()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    step.launch(plan)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_step_with_no_plan(rig_with):
    step = make_step(rig_with("builtin"), requests=((3, 90),))
    step.launch(None)
    assert step.check(None) <= 1


def test_scratch_at_huge_offsets(rig_with):
    rig = rig_with("builtin")
    step = make_step(rig, requests=((9, 90),), heads=(4, 1), head_size=32)
    pool = Buffer(torch.zeros(9, 4, 16, 32), Layout(far=True), rig.device, 0)
    far = dataclasses.replace(scratch(9), output=pool.tensor)
    step.launch(Plan(scratch=far))
    assert step.check(None) <= 1


def test_rows_past_the_last_request_are_left_alone(builtin):
    out, cache = zeros(3, 4, 32) + 7, zeros(1, 16, 2, 32) + 1
    batch = AttentionBatch(ints(2) + torch.arange(2).to(ints(1)), ints(1) + 1, ints(1, 1), 1, 1)
    for plan in None, Plan(scratch=scratch(3)):
        builtin.paged_attention(zeros(3, 4, 32), cache, cache, out, batch, Scoring(1.0), plan)
        assert out.flatten(1).unique(dim=1).tolist() == [[1], [7], [7]]


@pytest.mark.parametrize("split", ["one-pass", "segments", "shares"])
def test_rows_that_see_no_key_get_zeros(rig, builtin, split):
    """An engine may pad a captured step with requests of one token and no context."""
    q, cache = zeros(3, 4, 32), zeros(1, 16, 2, 32) + 1
    starts, lengths = (torch.tensor(x).to(ints(1)) for x in ([0, 1, 2, 3], [0, 600, 0]))
    batch, scoring, out = AttentionBatch(starts, lengths, ints(3, 38), 1, 600), Scoring(1.0), q + 7
    plan = Plan(scratch=scratch(3)) if split == "segments" else None
    if split == "shares":
        planning = Planning(rig.target, lambda shape, dtype: zeros(*shape, dtype=dtype))
        plan = builtin.plan_attention(q, cache, cache, batch, scoring, planning)
        assert plan.shares
    builtin.paged_attention(q, cache, cache, out, batch, scoring, plan)
    assert out.flatten(1).unique(dim=1).tolist() == [[0], [1], [0]]
