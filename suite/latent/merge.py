"""The merge of two results: what describes a case, how one is drawn, and its step."""

from typing import Literal

import torch

from infercts.harness.cases.steps import Step
from infercts.protocol import Needs
from reference.latent import merge
from suite.common.case import ServingCase
from suite.common.drawing import Draws, draw_serving, inside
from suite.latent.checks import assert_answer

DTYPES = ("bfloat16", "float16", "float32")
_SIZES = (128, 512, 8, 72, 192, 256)
# e^89 overflows fp32, and -20,000 is below the finite value that some kernels take for "empty".
_LEVELS = (0, 5, 200, -200, 12, -20_000, 3000)
_GAPS = (1, 0.01, 4, 0, 30, 0.3, 120, 10, 1e4, 2, 0.1)


class MergeCase(ServingCase, frozen=True, kw_only=True):
    tokens: int
    heads: int = 5
    # None leaves these two to the backend's scope.
    head_size: int | None = None
    dtype: str | None = None
    pattern: Literal["spread", "normal", "extremes"] = "spread"
    lse: bool = False
    in_place: bool = False  # out is a
    empty: bool = False  # some rows have no keys on one side, or on both
    far: Literal["a", "b", "out", "a_lse", "lse"] = "out"

    def settled(self, context):
        scope = context.scope
        return self.but(
            head_size=self.head_size or inside(_SIZES, scope.head_sizes)[0],
            dtype=self.dtype or inside(DTYPES, scope.dtypes)[0],
        )

    @property
    def is_large(self):
        return self.cost[0] > 2**18

    @property
    def cost(self):
        """For the limits of `--cases`: its largest tensor's elements, and the oracle's products."""
        return self.tokens * self.heads * self.head_size, 0

    @property
    def needs(self):
        uses = {"lse": self.lse, "in-place": self.in_place, "empty-parts": self.empty}
        return Needs(self.features(uses), self.dtype, self.head_size, sizes={"heads": self.heads})


def draw_merge(choose, context):
    scope = context.scope
    return MergeCase(
        tokens=choose([1, 2, 7, 33]),
        heads=choose([1, 3, 8, 16]),
        head_size=choose(inside(_SIZES, scope.head_sizes)),
        dtype=choose(inside(DTYPES, scope.dtypes)),
        lse="lse" not in scope.without and choose([False, True]),
        in_place="in-place" not in scope.without and choose([False, True]),
        empty="empty-parts" not in scope.without and choose([False, True]),
        **draw_serving(choose, scope),
    )


def draw_parts(case, seed, context):
    """The case, then a, a_lse, b and b_lse."""
    draws, dtype, rows = Draws(seed), getattr(torch, case.dtype), case.tokens * case.heads
    sequence = draws.normal(2 * rows + case.head_size - 1)
    parts = sequence.unfold(0, case.head_size, 1)[draws.permutation(2 * rows)].view(2, rows, -1)
    logs, row = draws.normal(2, rows), torch.arange(rows)
    if case.pattern != "normal":
        logs = (
            logs * torch.tensor(_GAPS)[row % len(_GAPS)] + torch.tensor(_LEVELS)[row % len(_LEVELS)]
        )
    if case.pattern == "extremes":  # the sum of two is beyond the type
        parts = (parts.clamp(-3, 3) + 12) * (
            torch.finfo(dtype).max / 16 if case.dtype == "float16" else 2.0**100
        )
        parts[..., 1::2] *= 2.0 ** (-28 if case.dtype == "float16" else -200)
    if case.empty:
        kind = (row + draws.python.randrange(3)) % 13
        logs[0, (kind == 0) | (kind == 2)] = logs[1, (kind == 1) | (kind == 2)] = -torch.inf
    shape = 2, case.tokens, case.heads
    parts, logs = parts.to(dtype).view(*shape, -1), logs.float().view(shape)
    return case, parts[0], logs[0], parts[1], logs[1]


class MergeStep(Step):
    def __init__(self, stage, problem, context):
        self._stage, self._backend, (case, *self._parts) = stage, context.backend, problem
        self._case, self._arguments = case, []
        for name, part, logs in ("a", *self._parts[:2]), ("b", *self._parts[2:]):
            # A side with no keys was never written.
            part = part.where(logs.isfinite()[..., None], stage.blank((1,), part.dtype))
            is_out = case.in_place and name == "a"
            self._arguments += [
                stage.input(name, part, case.far == name, writable=is_out),
                stage.input(f"{name}_lse", logs, case.far == f"{name}_lse"),
            ]
        out = self._arguments[0]
        if not case.in_place:
            out = stage.output("out", part.shape, part.dtype, case.far == "out")
        lse = stage.output("lse", logs.shape, logs.dtype, case.far == "lse") if case.lse else None
        self._arguments += [out, lse]

    def launch(self, _):
        self._backend.merge_attention(*self._arguments)

    def check(self, _):
        case, read = self._case, self._stage.read
        answer = merge(*(x.double() for x in self._parts), self._parts[0].dtype)
        out, lse = read("a" if case.in_place else "out"), read("lse") if case.lse else None
        return assert_answer(answer, out, lse, lambda token: f"token {token}")
