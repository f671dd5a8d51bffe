"""The cases of the two elementwise gates."""

from typing import Literal

import torch

from infercts.protocol import Needs
from infercts.protocol.moe import Glu
from infercts.protocol.tokenwise import Activation
from reference import tokenwise as oracle
from suite.common.axes import setting, values
from suite.common.drawing import Draws
from suite.tokenwise import inputs
from suite.tokenwise.case import DTYPE, TOKENS, TokenCase, first_allowed
from suite.tokenwise.record import record
from suite.tokenwise.step import Problem

CURVES = {
    "silu": {"function": "silu"},
    "clamped-glu": {"function": "silu", "limit": 10.0},
    "gpt-oss-glu": {"function": "silu", "alpha": 1.702, "beta": 1.0, "limit": 7.0},
    "gelu": {"function": "gelu"},
    "gelu-tanh": {"function": "gelu-tanh"},
}


class ActivationCase(TokenCase, frozen=True, kw_only=True):
    width: int = 384  # of the output
    function: Literal["silu", "gelu", "gelu-tanh"] | None = None
    alpha: float = 1.0  # these three are those of `Glu`
    beta: float = 0.0
    limit: float | None = None  # None for none
    interleaved: bool = False
    every_value: bool = False  # whether the gate takes each value of its type

    @property
    def row(self):
        return (2 * self.width,)

    def settled(self, context):
        case = TokenCase.settled(self, context)
        if self.function or self.curve != "silu":
            return case.but(function=self.function or "silu")
        return case.but(**CURVES[first_allowed(context, *CURVES)])

    @property
    def curve(self):
        if (self.alpha, self.beta) != (1, 0):
            return "gpt-oss-glu"
        return "clamped-glu" if self.limit else self.function or "silu"

    @property
    def needs(self):
        features = self.features({self.curve: True, "interleaved": self.interleaved})
        return Needs(features, self.dtype, sizes={"tokens": self.tokens, "width": self.width})


def activation_problem(case, seed, context):
    draws, dtype, shape = Draws(seed), getattr(torch, case.dtype), (case.distinct, case.width)
    gate, up = inputs.gates(draws, *shape), inputs.factors(draws, 16, *shape)
    if case.every_value:  # and a product that stays finite
        gate = inputs.every_value(draws, dtype, 2.0**60, *shape)
        up = inputs.picked(draws, (1, -1, 0.5), *shape) - case.beta
    x = torch.stack([gate.to(dtype), up.to(dtype)], 2 if case.interleaved else 1).flatten(1)
    glu = Glu(alpha=case.alpha, beta=case.beta, limit=case.limit)
    activation = Activation(function=case.function, glu=glu, interleaved=case.interleaved)
    rules = {**vars(glu), "interleaved": case.interleaved, "roundings": context.scope.roundings}
    return Problem(
        case=case,
        seed=seed,
        rows={"x": x},
        answers={"out": oracle.gated_activation(x, case.function, **rules)},
        call=lambda backend, at: backend.gated_activation(at.x, at.out, activation),
    )


class AddCase(TokenCase, frozen=True, kw_only=True):
    width: int = 384
    gate: Literal["element-gate", "row-gate", "no-gate"] | None = None
    addend: bool | None = None
    extreme: bool = True  # whether some rows are tiny, and some huge

    @property
    def row(self):
        return (self.width,)

    def settled(self, context):
        return TokenCase.settled(self, context).but(
            gate=self.gate or first_allowed(context, "element-gate", "row-gate", "no-gate"),
            addend="addend" not in context.scope.without if self.addend is None else self.addend,
        )

    @property
    def needs(self):
        features = self.features({self.gate: True, "addend": self.addend})
        return Needs(features, self.dtype, sizes={"tokens": self.tokens, "width": self.width})


def add_problem(case, seed, context):
    draws, dtype, count = Draws(seed), getattr(torch, case.dtype), case.distinct
    size = inputs.picked(draws, (1, 1, 2.0**-9, inputs.large(dtype)), count, 1) ** case.extreme
    x, addend = ((size * inputs.factors(draws, 4, count, case.width)).to(dtype) for _ in "xa")
    gate = inputs.gates(draws, count, case.width if case.gate == "element-gate" else 1).to(dtype)
    rows = {"x": x, "gate": None if case.gate == "no-gate" else gate}
    rows["addend"] = addend if case.addend else None
    return Problem(
        case=case,
        seed=seed,
        rows=rows,
        answers={"out": oracle.gated_add(**rows)},
        call=lambda backend, at: backend.gated_add(at.x, at.gate, at.addend, at.out),
    )


def _activations_of(model):
    for it in model.activations:
        fields = {name: getattr(it, name) for name in it.__struct_fields__ if name != "name"}
        yield it.name, ActivationCase(dtype=model.dtype, **fields)


def _gates_of(model):
    for it in model.gates:
        gate = {0: "no-gate", 1: "row-gate"}.get(it.gate_width, "element-gate")
        yield it.name, AddCase(dtype=model.dtype, width=it.width, gate=gate, addend=it.adds)


_DRAWN = {"width": values("width", 64, 1, 2, 7, 8, 31, 96, 127, 129, 288, 520, 1023, 1025)}
_WIDE = ActivationCase(width=4096, function="silu")
ACTIVATION = record(
    "gated_activation",
    activation_problem,
    typical=ActivationCase(),
    ragged=lambda case: case.but(width=363),
    axes={
        "pairs": values("interleaved", halves=False, interleaved=True),
        "tokens": TOKENS,
        "width": values("width", 128, 360, 1003, 2880),
        "curve": {name: setting(**fields) for name, fields in CURVES.items()},
        "dtype": DTYPE,
    },
    main=("pairs", "curve", "dtype"),
    rows=28,
    drawn=_DRAWN,
    compiled={"SiLU": _WIDE, "GELU, interleaved": _WIDE.but(function="gelu", interleaved=True)},
    timed={"gated_activation-8192x4096": (_WIDE.but(tokens=8192), 4096 * 6, {})},
    shapes_of=_activations_of,
    unit_tests=[ActivationCase(**fields) for fields in CURVES.values()],
)
_SHARED_EXPERT = AddCase(width=4096, gate="row-gate", addend=True)
ADD = record(
    "gated_add",
    add_problem,
    typical=AddCase(),
    ragged=lambda case: case.but(width=363),
    axes={
        "addend": values("addend", alone=False, addend=True),
        "tokens": values("tokens", 1, 40, 300, 1100),
        "width": values("width", 128, 1003, 2048),
        "gate": values("gate", "element-gate", "row-gate", "no-gate"),
        "dtype": DTYPE,
    },
    main=("addend", "gate", "dtype"),
    rows=21,
    drawn=_DRAWN,
    compiled={"a gate a row": _SHARED_EXPERT, "a gate an element": AddCase(gate="element-gate")},
    timed={"gated_add-8192x4096": (_SHARED_EXPERT.but(tokens=8192), 4096 * 6, {})},
    shapes_of=_gates_of,
    unit_tests=[AddCase(gate=gate, extreme=False) for gate in ("element-gate", "row-gate")],
)
