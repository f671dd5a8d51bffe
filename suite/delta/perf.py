"""Both operations, timed. All requests are alike, and have a state."""

import torch

from infercts import Gates, Planning, SlotBatch
from infercts.harness.cases.steps import Step
from suite.common.batching import starts_of
from suite.common.workloads import DeviceDraws, Work, Workload, assert_finite, sample
from suite.delta.case import ConvCase, RuleCase
from suite.delta.expected import expected_of_convolution, expected_of_rule

_CHECKED_CHANNELS = 64


def _batch(case, slots):
    count, new = len(slots), case.requests[0][0]
    has_state = slots.new_ones(count, dtype=torch.bool) if case.step == "prefill" else None
    accepted = slots[:, 0] * 0 + (new + 1) // 2 if case.step == "verify" else None
    return SlotBatch(starts_of([new] * count).to(slots.device), slots, has_state, accepted, new)


class TimedStep(Step):
    """Some requests are checked, as a batch of their own with a pool of their own."""

    def __init__(self, stage, case, context):
        self._stage, self._case, self._context = stage, case, context
        self._draws, count, new = DeviceDraws(stage), len(case.requests), case.requests[0][0]
        table, self._pool_size = self._draws.block_table([case.slots] * count, 1)
        self._batch, checked = _batch(case, table + 1), torch.tensor(sample(count))
        self._rows = (checked[:, None] * new + torch.arange(new)).flatten()
        self._slots = [0, *(table[checked] + 1).flatten().tolist()]
        self._sample = _batch(case, torch.arange(1, len(self._slots)).int().view(len(checked), -1))

    def _output(self, returned):
        out = returned if isinstance(returned, torch.Tensor) else self._out
        assert_finite("out", out)
        return out[self._rows]


class TimedRule(TimedStep):
    """The last key head is checked. Its keys have one element each, so that its bound is narrow."""

    def __init__(self, stage, case, context):
        super().__init__(stage, case, context)
        (key_heads, heads), (key_dim, value_dim) = case.heads, case.dims
        draws, dtype = self._draws, getattr(torch, case.dtype)
        widths = [key_heads * key_dim] * 2 + [heads * value_dim]
        q, k, v = draws.normal(case.tokens, sum(widths), dtype=dtype).split(widths, 1)
        q, k, v = (
            q.unflatten(1, (-1, key_dim)),
            k.unflatten(1, (-1, key_dim)),
            v.unflatten(1, (heads, -1)),
        )
        k[:, -1] *= k[:, -1] == k[:, -1].amax(-1, keepdim=True)
        self._inputs = q, k, v, *draws.normal(2, case.tokens, heads, dtype=dtype)
        shape = self._pool_size + 1, heads, value_dim, key_dim
        self._state = draws.normal(*shape, dtype=dtype if case.half_state else torch.float32)
        self._out, self._group = stage.unguarded(v.shape, dtype), heads // key_heads
        a_log = torch.linspace(1, -5, heads, device=stage.device)
        self._gates = Gates(a_log, draws.normal(heads), key_dim**-0.5)
        self._before = self._state[self._slots, -self._group :]

    def plan(self):
        planning = Planning(self._context.target, self._stage.workspace())
        return self._context.hook("plan_delta", self._inputs[2], self._batch, planning)

    def launch(self, plan):
        arguments = *self._inputs, self._state, self._out, self._batch, self._gates
        return self._context.backend.delta_rule(*arguments, *[plan] * (plan is not None))

    def check(self, returned):
        last, gates = slice(-self._group, None), self._gates
        q, k = (x[self._rows, -1:].cpu() for x in self._inputs[:2])
        others = (x[self._rows, last].cpu() for x in self._inputs[2:])
        gates = Gates(gates.a_log[last].cpu(), gates.dt_bias[last].cpu(), gates.scale)
        expected = expected_of_rule(q, k, *others, self._before.cpu(), self._sample, gates)
        out = self._output(returned)[:, last]
        return expected.check(out.cpu(), self._state[self._slots, last].cpu())


class TimedConvolution(TimedStep):
    def __init__(self, stage, case, context):
        super().__init__(stage, case, context)
        draws, dtype, channels = self._draws, getattr(torch, case.dtype), case.channels
        self._x = draws.normal(case.tokens, channels, dtype=dtype)
        self._weight = draws.normal(channels, case.taps, dtype=dtype)
        shape = self._pool_size + 1, case.taps - 2 + case.slots, channels
        self._state = draws.normal(*shape, dtype=dtype).mT
        self._out = stage.unguarded(self._x.shape, dtype)
        self._some = slice(None, None, max(1, channels // _CHECKED_CHANNELS - 1))
        self._before = self._state[self._slots, self._some]

    def launch(self, _):
        arguments = self._x, self._weight, None, self._state, self._out, self._batch, "silu"
        return self._context.backend.causal_conv(*arguments)

    def check(self, returned):
        some, rounds = self._some, "16-bit-products" in self._context.scope.roundings
        x, weight, before = self._x[self._rows, some], self._weight[some], self._before
        inputs = x.cpu(), weight.cpu(), None, before.cpu(), self._sample
        expected = expected_of_convolution(*inputs, "silu", rounds)
        out = self._output(returned)[:, some]
        return expected.check(out.cpu(), self._state[self._slots, some].cpu())


def rule_workload(step, count, new, heads=(16, 32), must_reach=None, **fields):
    fields = {"head_size": 128} | fields
    case = RuleCase(step=step, requests=((new, new + 1),) * count, heads=heads, **fields)
    key_dim, value_dim = case.dims
    token = 2 * 2 * (heads[0] * key_dim + heads[1] * (value_dim + 1))
    elements = heads[1] * key_dim * value_dim
    states = count * (1 + case.slots) * elements * (2 if case.half_state else 4)
    work = Work(case.tokens * token + states, 6 * case.tokens * elements)
    group = "delta-prefill" if step == "prefill" else "delta"
    return Workload(case, work, TimedRule, must_reach or {}, group)


def convolution_workload(step, count, new, channels=8192, must_reach=None, **fields):
    fields |= {"bias": False, "silu": True, "channels_last": True}
    case = ConvCase(step=step, requests=((new, new + 1),) * count, channels=channels, **fields)
    work = Work(2 * channels * (2 * case.tokens + 2 * count * (case.taps - 1) + case.taps))
    return Workload(case, work, TimedConvolution, must_reach or {})
