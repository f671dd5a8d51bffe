"""What the builtin delta rule and its convolution promise beyond the contract."""

import pytest
import torch

from infercts import Gates, Planning, SlotBatch
from infercts.errors import InputError
from suite.common.batching import int32
from suite.common.drawing import Draws
from suite.common.operation import check
from suite.delta.operations import DELTA_RULE
from suite.selftest.kernels.test_builtin import call, ints, zeros

pytestmark = pytest.mark.selftest


def floats(*shape):
    return zeros(*shape, dtype=torch.float32)


def prefill():
    return {"has_state": zeros(2, dtype=torch.bool), "max_query_len": 2}


def rule_arguments():
    tensors = {"q": zeros(2, 2, 32), "k": zeros(2, 2, 32), "v": zeros(2, 4, 16)}
    tensors |= {"a": zeros(2, 4), "b": zeros(2, 4), "state": floats(3, 4, 16, 32)}
    records = {"batch": SlotBatch(ints(3), ints(2, 2)), "gates": Gates(floats(4), floats(4), 1.0)}
    return tensors | {"out": zeros(2, 4, 16)} | records


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"q": zeros(2, 64)}, r"q must have shape \[tokens, key heads, key size\]"),
        (lambda: {"k": zeros(2, 2, 32).half()}, "k must have dtype torch.bfloat16"),
        (lambda: {"a": zeros(2, 2)}, "a has value heads = 2, but v has 4"),
        (lambda: {"state": floats(3, 4, 32, 16)}, "state has value size = 32, but v has 16"),
        (lambda: {"state": floats(3, 4, 16, 32).to("meta")}, "state is on meta"),
        (lambda: {"a_log": zeros(4)}, "a_log must have dtype torch.float32"),
        (lambda: {"scale": None}, "scale must be a finite number, not None"),
        (lambda: {"scale": float("nan")}, "scale must be a finite number, not nan"),
        (lambda: {"gates": None}, "gates must be a Gates, not NoneType"),
        (lambda: {"batch": {}}, "batch must be a SlotBatch, not dict"),
        (lambda: dict.fromkeys("qk", zeros(2, 3, 32)), "4 heads, which is not a positive multiple"),
        (
            lambda: dict.fromkeys("qk", zeros(2, 2, 257)) | {"state": floats(3, 4, 16, 257)},
            "keys must have 1 to 256 elements",
        ),
        (lambda: {"slots": ints(2)}, r"slots must have shape \[requests, slots of a request\]"),
        (lambda: {"slots": ints(2, 0)}, "slots has no column"),
        (lambda: {"slots": ints(2, 1).long()}, "slots must have dtype torch.int32"),
        (lambda: {"query_start_loc": ints(2)}, "has 2 elements, but slots has 2 requests"),
        (lambda: {"max_query_len": 2}, "neither has_state nor accepted decodes one token"),
        (lambda: {"max_query_len": 0}, "there are tokens, but max_query_len is 0"),
        (lambda: {"has_state": ints(2)}, "has_state must have dtype torch.bool"),
        (lambda: {"accepted": ints(3)}, "accepted has requests = 3, but slots has 2"),
        (lambda: prefill() | {"accepted": ints(2)}, "but not both"),
        (lambda: {"accepted": ints(2), "max_query_len": 3}, "3 tokens takes as many slots"),
        (lambda: {"accepted": ints(2), "max_query_len": 65}, "64 tokens a request at most"),
    ],
)
def test_rule_names_what_is_wrong(rig_with, changes, cause):
    with pytest.raises(InputError, match=cause):
        call(rig_with("builtin").backend.delta_rule, rule_arguments(), changes())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"weight": zeros(4, 8)}, "weight has channels = 4, but x has 8"),
        (lambda: {"weight": zeros(8, 1)}, "weight must have 2 to 16 taps, not 1"),
        (lambda: {"bias": zeros(4)}, "bias has channels = 4, but x has 8"),
        (lambda: {"state": floats(3, 8, 3)}, "state must have dtype torch.bfloat16"),
        (lambda: {"state": zeros(3, 8, 2)}, "2 columns, but 4 taps and 0 drafts need 3"),
        (lambda: {"accepted": ints(2), "max_query_len": 2}, "4 taps and 1 drafts need 4"),
        (lambda: {"activation": "gelu"}, "activation must be 'silu' or None, not 'gelu'"),
        (lambda: dict.fromkeys(["x", "out"], zeros(2, 8)), "out cannot be x"),
    ],
)
def test_convolution_names_what_is_wrong(rig_with, changes, cause):
    arguments = {"x": zeros(2, 8), "weight": zeros(8, 4), "bias": None, "state": zeros(3, 8, 3)}
    arguments |= {"out": zeros(2, 8), "batch": SlotBatch(ints(3), ints(2, 1)), "activation": None}
    with pytest.raises(InputError, match=cause):
        call(rig_with("builtin").backend.causal_conv, arguments, changes())


def test_plan_of_a_smaller_step_is_refused(rig_with):
    rig, arguments = rig_with("builtin"), rule_arguments()
    planning = Planning(rig.target, lambda shape, dtype: zeros(*shape, dtype=dtype))
    plan = rig.backend.plan_delta(
        zeros(2, 1, 16), SlotBatch(ints(3), ints(2, 1), **prefill()), planning
    )
    with pytest.raises(InputError, match="the plan is for a smaller step"):
        call(rig.backend.delta_rule, arguments | {"plan": plan}, prefill())


def test_prefill_needs_no_plan(rig_with, monkeypatch):
    rig = rig_with("builtin")
    monkeypatch.delattr(rig.setup.backend.implementation, "plan_delta")
    check(rig, DELTA_RULE, DELTA_RULE.typical.but(heads=(1, 1)))
    assert rig.backend.called == {"delta_rule"}


def test_chunked_prefill_takes_any_strides_for_its_small_tensors(rig_with):
    """The condition odd-strides does not reach it, since that also spreads q, k and v."""
    rig, draws = rig_with("builtin"), Draws(0)
    q, k, v = draws.normal(3, 70, 2, 16).to(rig.device, torch.bfloat16)
    small = [*draws.normal(2, 70, 2).bfloat16(), *(draws.normal(2, 2).float() - 1)]
    small += int32([0, 3, 70]), int32([[2], [1]]), torch.tensor([False, True])

    def results(spread):
        a, b, a_log, dt_bias, *indices = (spread(x.to(rig.device)) for x in small)
        state, out = floats(3, 2, 16, 16) + 1, torch.zeros_like(v)
        batch = SlotBatch(*indices, max_query_len=67)
        rig.backend.delta_rule(q, k, v, a, b, state, out, batch, Gates(a_log, dt_bias, 1.0))
        return state, out

    spread_out = results(lambda x: torch.stack([x, x.new_zeros(x.shape)], -1)[..., 0])
    assert all(map(torch.equal, spread_out, results(lambda x: x)))


def test_one_row_over_a_tile(rig_with):
    case = DELTA_RULE.typical.but(step="decode", requests=((1, 2),), head_size=(16, 129))
    check(rig_with("builtin"), DELTA_RULE, case)
