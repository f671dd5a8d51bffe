"""The cases of the top-k and top-p filter."""

from typing import Literal

import torch

from infercts.protocol import Needs
from suite.common.axes import setting, values
from suite.common.drawing import Draws
from suite.tokenwise import inputs
from suite.tokenwise.case import TokenCase
from suite.tokenwise.checks import judge_filter
from suite.tokenwise.record import record
from suite.tokenwise.step import Problem, TokenStep

Pattern = Literal[
    "mixed",
    "normal",
    "negative",
    "steep",
    "broad",
    "close",
    "masked",
    "lowest",
    "ends",
    "dominant",
    "periodic",
]
_KS = 1, 2, 5, 20, 50, 128, 256, 257, 1025, 2049
_PS = 1e-9, 1e-3, 0.1, 0.3, 0.5, 0.5, 0.8, 0.9, 0.95, 0.99, 1.0
_MOST_INTERPRETED_TILES = 24


class FilterCase(TokenCase, frozen=True, kw_only=True):
    tokens: int = 11
    width: int = 1000  # of the vocabulary
    top_k: bool | None = None
    top_p: bool | None = None
    k: int | None = None  # None gives each row its own k, or its own p
    p: float | None = None
    ties: bool = False  # whether logits are rounded as a 16-bit head's are, and some rows flat
    pattern: Pattern = "mixed"  # which takes the others in turns

    @property
    def row(self):
        return (self.width,)

    @property
    def is_large(self):
        return self.tokens * -(-self.width // 8192) > _MOST_INTERPRETED_TILES

    def settled(self, context):
        without = context.scope.without
        return self.but(
            dtype=self.dtype or "float32",
            top_k="top-k" not in without if self.top_k is None else self.top_k,
            top_p="top-p" not in without if self.top_p is None else self.top_p,
        )

    @property
    def needs(self):
        features = self.features({"top-k": self.top_k, "top-p": self.top_p, "ties": self.ties})
        return Needs(features, self.dtype, sizes={"tokens": self.tokens, "width": self.width})


def _row(kind, draws, width):
    x = 4 * draws.normal(width)
    if kind == "close":  # neighbours in fp32
        return 1 + draws.permutation(width).double() * 2.0**-23
    if kind in ("masked", "lowest"):  # as by a grammar, which may leave fewer than k
        allowed = draws.permutation(width) <= draws.uniform(0, 1, 1) ** 4 * min(width, 2000)
        return x.where(allowed, -torch.inf if kind == "masked" else torch.finfo(torch.float32).min)
    if kind == "ends":
        x[0], x[-1] = x.max() + 1, x.max() + 1.001  # which tie once they are rounded
    if kind == "dominant":  # which misleads a guess from the row's spread
        x[x.argmin()] = 60
    if kind == "periodic":  # the best all fall to a few of a kernel's lanes
        x[::2048] += 20
    changed = {"negative": x - 60, "steep": 10 * x + 300, "broad": x / 40, "flat": 0 * x.abs()}
    return changed.get(kind, x)


def problem(case, seed, context):
    draws, count, width = Draws(seed), case.distinct, case.width
    kinds = (
        Pattern.__args__[1:] + ("flat",) * case.ties if case.pattern == "mixed" else [case.pattern]
    )
    start, logits = draws.python.randrange(len(kinds)), torch.empty(count, width)
    for n, row in enumerate(logits):
        row.copy_(_row(kinds[(start + n) % len(kinds)], draws, width))
    if case.ties:
        logits = logits.bfloat16().float()
    ks = [case.k] if case.k else [*_KS, width // 2, width - 1, width, width]
    k = inputs.picked(draws, ks, count).clamp(1, width).int() if case.top_k else None
    p = inputs.picked(draws, _PS if case.p is None else [case.p], count).float()
    return Problem(
        case=case,
        seed=seed,
        rows={"logits": logits, "k": k, "p": p if case.top_p else None},
        call=lambda backend, at: backend.top_k_top_p(at.logits, at.k, at.p),
    )


class FilterStep(TokenStep):
    def place(self, name, values, writable=False):
        super().place(name, values, writable=name == "logits")
        if name == "k" and values is not None:
            self.other_contents = {"k": torch.ones_like(values)}

    def padding_of(self, name, rows):
        usual = {"k": min(2, self.case.width), "p": 0.5}
        return rows.new_full((1,), usual[name]) if name in usual else super().padding_of(name, rows)

    def check(self, _):
        got, twins = self.results("logits")
        judge_filter(got, *(x if x is None else x[twins] for x in self.problem.rows.values()))


class TimedFilter(FilterStep):
    """Filtered logits are quicker to filter again, so each launch first copies fresh ones in."""

    def place_tensors(self):
        super().place_tensors()
        self.place("fresh", self.problem.rows["logits"][self.sources])

    def launch(self, plan):
        self.tensors["logits"].copy_(self.tensors["fresh"])
        super().launch(plan)


def _shapes_of(model):
    if model.vocabulary:
        yield str(model.vocabulary), FilterCase(width=model.vocabulary)


_SERVED = FilterCase(tokens=64, width=129_280, top_k=True, top_p=True, pattern="normal")
FILTER = record(
    "top_k_top_p",
    problem,
    step=FilterStep,
    timed_step=TimedFilter,
    typical=FilterCase(),
    ragged=lambda case: case.but(width=1003),
    axes={
        "ties": values("ties", distinct=False, ties=True),
        "tokens": values("tokens", 1, 11, 40, 140),
        "width": values("width", 50, 1024, 8200, 33_003),
        "k": {"no-k": setting(top_k=False), "top-k": setting(top_k=True)}
        | {str(k): setting(top_k=True, k=k) for k in (1, 50, 1025)},
        "p": {"no-p": setting(top_p=False), "top-p": setting(top_p=True)}
        | {str(p): setting(top_p=True, p=p) for p in (0.9, 1.0)},
    },
    main=("ties", "k", "p"),
    rows=40,
    cost=lambda case: case.tokens * case.width / 5e5,
    drawn={"width": values("width", 64, 1, 2, 3, 31, 255, 257, 1000, 2051)},
    compiled={"top-k and top-p": _SERVED},
    timed={"top_k_top_p-64x129280": (_SERVED.but(k=50, p=0.9), 129_280 * 16, {})},
    shapes_of=_shapes_of,
    model_steps={"decode": 13},
    unit_tests=[FilterCase(pattern="normal", k=50, p=0.9)],
)
