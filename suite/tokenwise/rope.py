"""RoPE's cases."""

import math
from typing import Literal

import torch

from infercts.protocol import Needs
from infercts.protocol.tokenwise import Rotation
from reference import tokenwise as oracle
from suite.common.axes import classes, listed, values
from suite.common.drawing import Draws, inside
from suite.tokenwise import inputs
from suite.tokenwise.case import DTYPE, TOKENS, TokenCase, first_allowed
from suite.tokenwise.record import record
from suite.tokenwise.step import Problem, TokenStep

_TABLE_ROWS = 300


class RopeCase(TokenCase, frozen=True, kw_only=True):
    heads: tuple[int, int] = (4, 2)  # of q and k; 0 for no k
    head_size: int | None = None
    columns: int | None = None  # that turn; None for all from `offset` on
    offset: int = 0
    interleaved: bool | None = None
    inverse: bool = False
    fp32_table: bool = False
    prefill: bool = False  # whether positions follow one another
    first_position: int = 0
    pattern: Literal["angles", "exact", "wide", "unit"] = "angles"

    @property
    def row(self):
        return sum(self.heads), self.head_size

    def settled(self, context):
        size = self.head_size or inside((128, 64), context.scope.head_sizes)[0]
        in_pairs = first_allowed(context, "halves", "interleaved") == "interleaved"
        return TokenCase.settled(self, context).but(
            head_size=size,
            columns=self.columns or size - self.offset,
            interleaved=in_pairs if self.interleaved is None else self.interleaved,
        )

    @property
    def needs(self):
        uses = {"halves": not self.interleaved, "interleaved": self.interleaved}
        uses |= {"offset": self.offset, "inverse": self.inverse, "no-keys": not self.heads[1]}
        sizes = {"tokens": self.tokens, "heads": self.heads[0], "columns": self.columns}
        sizes["kv_heads"] = max(self.heads[1], 1)
        features = self.features(uses | {"fp32-table": self.fp32_table})
        return Needs(features, self.dtype, self.head_size, sizes=sizes)


def _table(case, draws):
    """No formula gives it. YaRN scales its rows, so they are not of unit length either."""
    if case.pattern == "exact":
        return inputs.picked(draws, (0, 0.5, -0.5, 1, -1), _TABLE_ROWS, case.columns)
    angle = draws.uniform(-math.pi, math.pi, _TABLE_ROWS, case.columns // 2)
    return torch.cat([angle.cos(), angle.sin()], 1) * (1 if case.pattern == "unit" else 1.35)


def problem(case, seed, context):
    draws, dtype, count = Draws(seed), getattr(torch, case.dtype), case.distinct
    table = _table(case, draws).to(torch.float32 if case.fp32_table else dtype)
    if case.prefill:
        row = torch.arange(count) + draws.python.choice([0, 1, _TABLE_ROWS - count])
    else:  # with repeats, and both ends of the table
        row = draws.uniform(-20, _TABLE_ROWS + 20, count).long().clamp(0, _TABLE_ROWS - 1)
    x = draws.normal(count, *case.row)
    if case.pattern == "exact":
        x = (8 * x).round()
    if case.pattern == "wide":
        reach = math.log2(inputs.large(dtype)) + 3
        x *= inputs.sizes(draws, -reach, reach, count, case.row[0], 1)
    q, k = x.to(dtype).split(case.heads, 1)
    rows = {"q": q, "k": k if case.heads[1] else None}
    rotation = Rotation(interleaved=case.interleaved, offset=case.offset, inverse=case.inverse)
    rules = {**vars(rotation), "roundings": context.scope.roundings}
    return Problem(
        case=case,
        seed=seed,
        rows=rows | {"positions": row + case.first_position},
        constants={"cos_sin": table},
        answers={n: oracle.rope(x, table[row], **rules) for n, x in rows.items() if x is not None},
        call=lambda backend, at: backend.rope(at.q, at.k, at.positions, at.cos_sin, rotation),
    )


class RopeStep(TokenStep):
    def place(self, name, values, writable=False):
        super().place(name, values, writable, self.case.first_position * (name == "cos_sin"))


def _part(eighths, at_the_end=False):
    """So many eighths of the head turn. It follows the axis of head sizes."""

    def change(case):
        size = case.head_size or 128
        columns = max(size * eighths // 16, 1) * 2
        return case.but(head_size=size, columns=columns, offset=(size - columns) * at_the_end)

    return change


def _shapes_of(model):
    for it in model.ropes:
        fields = {name: getattr(it, name) for name in it.__struct_fields__ if name != "name"}
        last = max(model.max_len - _TABLE_ROWS, 0)
        yield it.name, RopeCase(dtype=model.dtype, first_position=min(last, 2**20), **fields)


LLAMA = RopeCase(heads=(32, 8), head_size=128, interleaved=False)
DEEPSEEK = RopeCase(heads=(16, 1), head_size=192, offset=128, interleaved=True)
ROPE = record(
    "rope",
    problem,
    step=RopeStep,
    typical=RopeCase(),
    ragged=lambda case: case.but(heads=(3, 1), head_size=80, columns=20),
    axes={
        "step": values("prefill", decode=False, prefill=True),
        "tokens": TOKENS,
        "heads": values(
            "heads", one=(1, 1), no_keys=(3, 0), alike=(5, 5), grouped=(14, 2), many=(40, 8)
        ),
        "head size": listed("head_sizes", "head_size", 64, 80, 128, 256),
        "part": {"whole": lambda case: case, "quarter": _part(2), "most": _part(6)}
        | {"offset": _part(2, at_the_end=True)},
        "pairs": values("interleaved", halves=False, interleaved=True),
        "direction": values("inverse", forward=False, inverse=True),
        "table": values("fp32_table", own_table=False, fp32_table=True),
        "positions": values("first_position", early=0, late=70_000),
        "dtype": DTYPE,
    },
    main=("part", "pairs", "direction", "dtype"),
    rows=40,
    drawn={
        "part": {"whole": lambda case: case}
        | classes(_part, 1, 3, 4, 7)
        | {f"last {n}": _part(n, at_the_end=True) for n in (1, 4, 5)},
        "pattern": values("pattern", "angles", "exact", "wide"),
    },
    compiled={"halves": LLAMA, "interleaved, fp32 table": DEEPSEEK.but(fp32_table=True)},
    timed={
        "rope-8192x40x128": (LLAMA.but(tokens=8192, pattern="unit"), 40 * 128 * 4, {"sm90": 0.8})
    },
    shapes_of=_shapes_of,
    unit_tests=[RopeCase(pattern="unit", interleaved=pairs) for pairs in (False, True)],
)
