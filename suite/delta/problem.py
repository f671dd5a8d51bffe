"""A case's numbers, which no serving condition changes. docs/delta.md describes the patterns."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from suite.common.drawing import Draws
from suite.delta.case import cut_for

# By value head, in turn: memories of about 50 tokens, 2, 1,000, and less than 1.
_LOG_RATES = (-4.0, -1.0, -7.0, 1.0)
_MEMORY_SCALE = 1 / 8  # a power of two, so that a kernel may fold it into an operand


class Turn(NamedTuple):
    """One step. Each list has an item for each request."""

    kind: str
    has_state: list[bool]
    accepted: list[int]
    inputs: dict[str, tuple[Tensor, ...]]

    @property
    def lengths(self):
        return [len(rows) for rows in next(iter(self.inputs.values()))]


def _turns(case, draw_inputs):
    if case.step == "decode" and any(new > 1 for new, _ in case.requests):
        raise ValueError("a decode step has one new token a request")
    # What a request may start from: any of its slots at first, and then those that it stored.
    requests, stored = case.requests, [case.slots] * len(case.requests)
    has_state = [end > new or case.step != "prefill" or not new for new, end in requests]
    for number, kind in enumerate((case.step, *case.then)):
        if number:
            later = [(new and new + number, end + 2 * number) for new, end in case.requests]
            requests, has_state = cut_for(kind, later, case.slots), [True] * len(requests)
        lengths = [new for new, _ in requests]
        accepted = [(end - new) % n + 1 for (new, end), n in zip(requests, stored, strict=True)]
        inputs = {name: x.split(lengths) for name, x in draw_inputs(sum(lengths)).items()}
        yield Turn(kind, has_state, accepted if kind == "verify" else [1] * len(lengths), inputs)
        stored = [max(new, 1) if kind == "verify" else 1 for new in lengths]


def _pick(draws, options, *shape):
    options = torch.as_tensor(options, dtype=torch.float64)
    return options[draws.uniform(0, len(options), *shape).long()]


class RuleProblem:
    def __init__(self, case, seed, context):
        self.case, self.seed, self._draws = case, seed, Draws(seed)
        self.dtype = getattr(torch, case.dtype)
        self.state_dtype = self.dtype if case.half_state else torch.float32
        self.is_exact = case.keys == "memory"
        self.slot_shape = case.heads[1], *case.dims[::-1]
        usual_scale = _MEMORY_SCALE if self.is_exact else case.dims[0] ** -0.5
        self.scale = case.scale or usual_scale
        states, draw_inputs = self._memory() if self.is_exact else self._continuous()
        self.states = (states * case.gain).to(self.state_dtype)

        def rounded(count):
            q, k, v, a, b = draw_inputs(count)
            inputs = {"q": q, "k": k, "v": v * case.gain, "a": a, "b": b}
            return {name: x.to(self.dtype) for name, x in inputs.items()}

        self.turns = list(_turns(case, rounded))

    def _memory(self):
        """Any two keys are equal, opposite or orthogonal, so the rule is a table of integers."""
        case, draws = self.case, self._draws
        (key_heads, heads), (key_dim, value_dim) = case.heads, case.dims
        order = 64 if key_dim % 64 == 0 else next(n for n in (16, 4, 1) if n <= key_dim)
        hadamard = torch.ones(1, 1, dtype=torch.float64)
        while len(hadamard) < order:
            hadamard = torch.kron(hadamard, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
        rows = torch.block_diag(*[hadamard] * (key_dim // order))
        rows = torch.nn.functional.pad(rows, (0, key_dim % order))[:, draws.permutation(key_dim)]
        keys = rows[draws.permutation(len(rows))[: case.memories]]
        self.a_log = torch.zeros(heads)
        self.dt_bias = _pick(draws, [0, 160, -160], heads).float()
        # Only every other head forgets, and with one key every token writes.
        forgetting, skipping = torch.arange(heads) % 2 / 40, 0.3 * (case.memories > 1)

        def draw_inputs(count):
            signs = _pick(draws, [-4, -2, 2, 4, 16], 2, count, key_heads, 1)
            q, k = _pick(draws, keys, 2, count, key_heads) * signs
            a = torch.where(draws.uniform(0, 1, count, heads) < forgetting, 32, -128) - self.dt_bias
            b = torch.where(draws.uniform(0, 1, count, heads) < skipping, -128, 32)
            return q, k, _pick(draws, range(-3, 4), count, heads, value_dim), a, b

        contents = _pick(draws, range(-3, 4), len(case.requests), heads, value_dim, len(keys))
        return contents @ keys / math.sqrt(order), draw_inputs

    def _continuous(self):
        case, draws = self.case, self._draws
        (key_heads, heads), (key_dim, value_dim) = case.heads, case.dims
        rates = {"extreme": (-6.0, 11.5, -3.0), "strong": (1.5, 0.0), "weak": (-9.0, 0.0)}
        rates = torch.tensor(rates.get(case.gates, _LOG_RATES))
        self.a_log = rates[torch.arange(heads) % len(rates)] + draws.normal(heads).float() / 4
        self.dt_bias = draws.normal(heads).float()
        # Sparse keys leave a quarter of the state's columns alone. Those only decay.
        columns = [0, key_dim - 1, *draws.permutation(key_dim)[: key_dim * 3 // 4].tolist()]

        def vectors(count):
            if case.keys == "normal":
                return draws.normal(2, count, key_heads, key_dim)
            # A key has one element, or two. Some have theirs where a recent key did.
            shape = count, key_heads, 2
            places = _pick(draws, columns, *shape).long()
            for back in 1, 5:
                places = torch.where(
                    draws.uniform(0, 1, *shape) < 0.2, places.roll(back, 0), places
                )
            sizes = _pick(draws, [-1, 1], *shape) * draws.uniform(0.5, 1, *shape)
            sizes[..., 1] *= draws.uniform(0, 1, count, key_heads) < 0.25
            k = sizes.new_zeros(count, key_heads, key_dim).scatter_add(2, places, sizes)
            # A query reads its own key, a recent one, an old one and any column.
            q = k + k.roll(2, 0) / 2 - k.roll(37, 0) / 2
            anywhere = draws.uniform(0, key_dim, count, key_heads, 1).long()
            return torch.stack([q.scatter_add(2, anywhere, sizes[..., :1]), k])

        def draw_inputs(count):
            # Some lengths are 0, some near the norm's epsilon, and some overflow a sum in fp16.
            tiny = 2**-13 if case.keys == "normal" else 2**-10
            lengths = _pick(draws, [0, tiny, 2**9, *[0.3, 1, 3] * 5], 2, count, key_heads, 1)
            q, k = vectors(count) * lengths
            return q, k, draws.normal(count, heads, value_dim), *self._gates(count)

        # Requests share the numbers of one state, each at other places.
        one = draws.normal(*self.slot_shape).float() / 2
        states = [one.flatten().roll(7 * n).view_as(one) for n in range(len(case.requests))]
        return torch.stack(states), draw_inputs

    def _gates(self, count):
        draws, kind, heads = self._draws, self.case.gates, self.case.heads[1]
        a, b = 2 * draws.normal(2, count, heads)
        if kind == "extreme":  # past softplus's usual switch at 20, and where exp overflows
            shifts = _pick(draws, [0, 0, -14, -100, 12, 21, 100, 1000], count, heads)
            a += shifts.where(self.a_log < 10, -14)
            b += _pick(draws, [0, 0, 0, -100, -12, 12, 100], count, heads)
        elif kind == "strong":
            a += _pick(draws, [1, 1, 1, -8, -8, 90], count, heads)
        elif kind == "spike":
            a[:1] = 60_000
        elif kind == "weak":
            a = a / 2 - 8 * (self.a_log > -4)
        elif kind == "open":
            a, b = a - 100, b + 8
        elif kind == "closed":
            b -= 200
        return a, b

    def put_first_state(self, pool, slots, request, accepted):
        pool[slots[accepted - 1]] = self.states[request]


class ConvProblem:
    def __init__(self, case, seed, context):
        self.case, self.seed, draws = case, seed, Draws(seed)
        self.dtype = self.state_dtype = getattr(torch, case.dtype)
        self.slot_shape = case.channels, case.taps - 2 + case.slots
        self.weight = (draws.normal(case.channels, case.taps) * case.gain).to(self.dtype)
        self.bias = draws.normal(case.channels).to(self.dtype) if case.bias else None
        reach = (11 if case.dtype == "float16" else 60) * case.extreme
        sizes = torch.linspace(-reach, reach, case.channels, dtype=torch.float64).round().exp2()

        def rows(*shape):
            return (draws.normal(*shape, case.channels) * sizes).to(self.dtype)

        self.states = rows(len(case.requests), case.taps - 1).mT
        self.turns = list(_turns(case, lambda count: {"x": rows(count)}))

    def put_first_state(self, pool, slots, request, accepted):
        pool[slots[0], :, accepted - 1 : accepted + self.case.taps - 2] = self.states[request]
