"""A case's numbers and right answers, which no serving condition changes."""

from functools import cache, cached_property

import torch

from infercts.harness.cases.checks import Mismatch, assert_within
from reference.matmul import Arithmetic, error_bound, product
from suite.common.drawing import Draws
from suite.matmul.matrices import gathered
from suite.matmul.patterns import draw_operands


class Table:
    """The answers for every distinct row of a with every distinct row of w, at one K."""

    def __init__(self, case, depth, draws, context):
        self.a, self.w = draw_operands(case, depth, draws, context.target.fp8 == "e4m3fnuz")
        dtype, count = getattr(torch, case.dtype), len(self.w.values)
        self.out_dtype = torch.float32 if case.fp32_out else dtype
        is_lattice = case.pattern in ("lattice", "ballast")
        bias = draws.uniform(-100, 100, count).round() if is_lattice else draws.normal(count) / 8
        self.bias = bias.to(dtype) if case.bias else None
        roundings = set(context.scope.roundings)
        is_short = "short-accumulator" in roundings
        self._how = Arithmetic(
            *case.formats,
            dtype,
            self.out_dtype,
            roundings,
            is_narrow=case.pattern.startswith("one-hot")
            or (is_lattice and not (is_short and (case.weight_only or case.pattern == "ballast"))),
            is_requantizable=case.pattern == "lattice" and not case.wide,
            has_16_bit_weights=is_lattice and not (case.any_scales or case.wide),
        )
        rounds_twice = "16-bit-partials" in roundings or (
            case.bias and "bias-after-rounding" in roundings
        )
        is_plain = self._how.has_16_bit_weights and self._how.is_narrow
        self.is_exact = is_plain and not (rounds_twice or self._how.quantizes_a)

    @property
    def _inputs(self):
        return self.a.numbers, self.w.numbers, None if self.bias is None else self.bias.double()

    @cached_property
    def want(self):
        return product(*self._inputs)

    @cached_property
    def bound(self):
        return error_bound(*self._inputs, self._how)

    def judge(self, got, rows, columns, name="out"):
        """`got` is [M, N]. The other two say which distinct row each of its own comes from."""
        if not self.is_exact:
            want, bound = (gathered(x[:, columns], rows) for x in (self.want, self.bound))
            return assert_within(name, got, want, bound)
        want = gathered(self.want.to(self.out_dtype)[:, columns], rows)
        if not torch.equal(got, want):
            try:
                assert_within(name, got, want.double(), torch.zeros(()).expand(want.shape))
            except Mismatch as problem:
                problem.args = (f"{problem}\nEvery sum is exact, so only one result is right.",)
                raise
        return None


class Problem:
    def __init__(self, case, seed, context):
        self.case, self.seed = case, seed
        self.table = cache(lambda depth: Table(case, depth, Draws(seed + depth), context))


def judge_any(a, w, bias, got, how):
    """For float64 operands of any origin, on the host. Gives the fraction of the bound used."""
    return assert_within("out", got, product(a, w, bias), error_bound(a, w, bias, how))
