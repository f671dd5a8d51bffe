"""The cases of the two norms."""

import math
from typing import Literal

import torch

from infercts.protocol import Needs
from infercts.protocol.tokenwise import Gating, Norm
from reference import tokenwise as oracle
from reference.intervals import rounded
from suite.common.axes import setting, values
from suite.common.drawing import Draws
from suite.tokenwise import inputs
from suite.tokenwise.case import DTYPE, TOKENS, TokenCase, first_allowed
from suite.tokenwise.record import record
from suite.tokenwise.step import Problem

Pattern = Literal["mixed", "normal", "integers", "outlier", "near-eps", "large", "zeros"]


class _Case(TokenCase, frozen=True, kw_only=True):
    heads: int | None = None  # None for rows of [T, D]
    width: int = 512
    eps: float = 1e-6
    fp32_weight: bool = False
    pattern: Pattern = "mixed"  # which takes the others in turns

    @property
    def row(self):
        return (self.heads, self.width) if self.heads else (self.width,)

    def needing(self, uses):
        sizes = {"tokens": self.tokens, "heads": self.heads or 1, "width": self.width}
        features = self.features(uses | {"fp32-weight": self.fp32_weight})
        return Needs(features, self.dtype, sizes=sizes)


class NormCase(_Case, frozen=True, kw_only=True):
    residual: bool | None = None
    weight_offset: float = 0.0
    in_place: bool = False
    centered: bool = False  # a LayerNorm, with a bias

    def settled(self, context):
        adds = "residual" not in context.scope.without if self.residual is None else self.residual
        return TokenCase.settled(self, context).but(residual=adds)

    @property
    def needs(self):
        uses = {"residual": self.residual, "per-head": self.heads, "in-place": self.in_place}
        return self.needing(
            uses | {"weight-offset": self.weight_offset, "layer-norm": self.centered}
        )


class GatedNormCase(_Case, frozen=True, kw_only=True):
    heads: int = 4
    width: int = 128
    function: Literal["silu", "sigmoid"] | None = None
    gate_first: bool = False

    def settled(self, context):
        function = self.function or first_allowed(context, "silu", "sigmoid")
        return TokenCase.settled(self, context).but(function=function)

    @property
    def needs(self):
        return self.needing({self.function: True, "gate-first": self.gate_first})


def _terms(case, draws, dtype):
    """x and a residual. Each head has a size of its own, and a mean that is not 0."""
    count = case.distinct * (case.heads or 1)
    plain = draws.normal(count, 2, case.width) + 0.5
    outlier, columns = plain.clone(), draws.uniform(0, 2 * case.width, count).long()
    outlier[torch.arange(count), 0, columns.clamp(max=case.width - 1)] = -1000
    kinds = {
        "normal": plain * inputs.sizes(draws, -3, 3, count, 1, 1),
        "integers": (4 * plain).round(),  # whose sum is exact
        "outlier": outlier,  # in the last column, or in any
        "near-eps": plain * math.sqrt(case.eps) / 2,
        "large": plain * inputs.large(dtype),
        "zeros": plain * 0,
        "also-normal": plain,  # so that the kinds are 7, and every head meets each
    }
    both = kinds.get(case.pattern)
    if both is None:
        both = inputs.by_turns(draws, list(kinds.values()), count)
    return (x.reshape(case.distinct, *case.row) for x in both.to(dtype).unbind(1))


def _weight(case, draws, dtype):
    return inputs.factors(draws, 2, case.width).to(torch.float32 if case.fp32_weight else dtype)


def norm_problem(case, seed, context):
    draws, dtype = Draws(seed), getattr(torch, case.dtype)
    (x, residual), weight = _terms(case, draws, dtype), _weight(case, draws, dtype)
    residual = residual if case.residual else None
    bias = _weight(case, draws, dtype) if case.centered else None
    rules = {"eps": case.eps, "weight_offset": case.weight_offset, "centered": case.centered}
    out = "x" if case.in_place else "out"
    answers = {out: oracle.add_rms_norm(x, residual, weight, bias=bias, **rules)}
    if case.residual:
        total = rounded(x.double() + residual, dtype)
        answers["residual"] = total, torch.zeros_like(total)

    def call(backend, at):
        norm = Norm(bias=at.bias, **rules)
        backend.add_rms_norm(at.x, at.residual, at.weight, getattr(at, out), norm)

    rows, constants = {"x": x, "residual": residual}, {"weight": weight, "bias": bias}
    return Problem(case=case, seed=seed, rows=rows, constants=constants, answers=answers, call=call)


def gated_problem(case, seed, context):
    draws, dtype = Draws(seed), getattr(torch, case.dtype)
    (x, _), weight = _terms(case, draws, dtype), _weight(case, draws, dtype)
    gate = inputs.gates(draws, *x.shape).to(dtype)
    norm, gating = Norm(eps=case.eps), Gating(function=case.function, gate_first=case.gate_first)
    return Problem(
        case=case,
        seed=seed,
        rows={"x": x, "gate": gate},
        constants={"weight": weight},
        answers={"out": oracle.gated_norm(x, gate, weight, case.eps, **vars(gating))},
        call=lambda backend, at: backend.gated_norm(at.x, at.gate, at.weight, at.out, norm, gating),
    )


def _norms_of(model):
    for it in model.norms:
        fields = {"heads": it.heads if it.heads > 1 else None, "width": it.size, "eps": it.eps}
        fields |= {"residual": it.residual, "weight_offset": it.weight_offset}
        fields |= {"centered": it.centered, "fp32_weight": it.centered}
        yield it.name, NormCase(dtype=model.dtype, **fields)


def _gated_norms_of(model):
    for it in model.gated_norms:
        fields = {"heads": it.heads, "width": it.size, "eps": it.eps, "function": it.function}
        yield it.name, GatedNormCase(dtype=model.dtype, **fields)


_SHARED_AXES = {
    "eps": values("eps", usual=1e-6, large=1e-3, tiny=1e-20),
    "weight": values("fp32_weight", own_weight=False, fp32_weight=True),
    "dtype": DTYPE,
}
_DRAWN = {"width": values("width", 64, 1, 2, 7, 8, 31, 96, 129, 250, 256, 520, 1023, 1536, 2049)}
_HIDDEN = NormCase(width=4096, residual=True, pattern="normal")
NORM = record(
    "add_rms_norm",
    norm_problem,
    typical=NormCase(),
    ragged=lambda case: case.but(width=1003),
    axes={
        "residual": values("residual", bare=False, residual=True),
        "tokens": TOKENS,
        "width": values("width", 100, 128, 1003, 2880, 4096),
        "heads": values("heads", rows=None, per_head=3),
        "kind": {"plain": setting(), "weight-offset": setting(weight_offset=1.0)}
        | {"layer-norm": setting(centered=True)},
        "out": values("in_place", apart=False, in_place=True),
        **_SHARED_AXES,
    },
    main=("residual", "width", "kind", "dtype"),
    rows=44,
    drawn=_DRAWN | {"heads": values("heads", None, 1, 2, 5, 8)},
    compiled={
        "7168 columns": _HIDDEN.but(width=7168),
        "16384 columns": _HIDDEN.but(width=16384),
        "heads of 128": NormCase(heads=8, width=128, residual=False),
    },
    timed={
        "add_rms_norm-64x4096": (_HIDDEN.but(tokens=64), 4096 * 8, {}),
        "add_rms_norm-8192x4096": (_HIDDEN.but(tokens=8192), 4096 * 8, {"sm90": 0.8}),
    },
    shapes_of=_norms_of,
    unit_tests=[NormCase(pattern="normal", residual=adds) for adds in (False, True)],
)
_HEADS = GatedNormCase(heads=32, pattern="normal")
GATED_NORM = record(
    "gated_norm",
    gated_problem,
    typical=GatedNormCase(),
    ragged=lambda case: case.but(heads=3, width=100),
    axes={
        "order": values("gate_first", norm_first=False, gate_first=True),
        "tokens": TOKENS,
        "width": values("width", 64, 100, 128, 1024),
        "heads": values("heads", 1, 3, 32),
        "function": values("function", "silu", "sigmoid"),
        **_SHARED_AXES,
    },
    main=("order", "function", "dtype", "weight"),
    rows=22,
    drawn=_DRAWN,
    compiled={"heads of 128": _HEADS},
    timed={"gated_norm-8192x32x128": (_HEADS.but(tokens=8192), 4096 * 6, {"sm90": 0.8})},
    shapes_of=_gated_norms_of,
    unit_tests=[GatedNormCase(pattern="normal")],
)
