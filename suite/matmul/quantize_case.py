"""What describes a quantiser's case, how one is drawn, and its input."""

import math
from typing import Literal

import torch

from infercts.protocol import Needs
from reference import quantized
from reference.formats import FORMATS as FLOATS
from suite.common.case import ServingCase
from suite.common.drawing import DTYPES, draw_serving, inside
from suite.matmul.case import Format, depth_in, has_fp32_scales, lacks_fp8, raised_into

KINDS = ("noise", "ties", "edges", "zeros")  # of block
QUANTIZED = ("fp8-group", "fp8-tensor", "fp8-row", "fp8-block", "mxfp8", "mxfp4", "nvfp4")
_MOST_INTERPRETED_TILES = 100
_EDGES = (1, 1.5, 1.75, 1.875)  # significands at which some rule's scale steps up


class QuantizeCase(ServingCase, frozen=True, kw_only=True):
    m: int
    pattern: Literal["mixed", "noise", "ties", "edges", "zeros"] = "mixed"
    then: tuple[tuple[int, int], ...] = ()  # the M and K of further calls; 0 for the same K
    far: Literal["x", "out"] = "x"  # what reaches huge offsets
    # None leaves these to the backend's scope.
    k: int | None = None
    format: Format | None = None
    rule: Literal["amax", "power-of-two", "given"] | None = None
    dtype: str | None = None

    @property
    def shapes(self):
        return (self.m, self.k), *self.then

    @property
    def is_large(self):
        rows = 4 if quantized.BLOCKS[self.format][1] else 1
        tiles = sum(-(-m // rows) * -(-k // 1024) for m, k in self.shapes)
        return tiles > _MOST_INTERPRETED_TILES

    def settled(self, context):
        scope = context.scope
        format = self.format or inside(QUANTIZED, scope.formats)[0]
        is_static = format == "fp8-tensor" and "dynamic-tensor-scale" in scope.without
        case = self.but(
            k=depth_in(format, self.k or raised_into(scope, "k", 416)),
            format=format,
            rule=self.rule or ("given" if is_static else "amax"),
            dtype=self.dtype or inside(DTYPES, scope.dtypes)[0],
        )
        later = [(m, depth_in(format, k or case.k)) for m, k in self.then]
        return case.but(then=tuple(x for x in later if not scope.leaves_out(case._needs(*x))))

    @property
    def cost(self):
        """The elements of its largest tensor, and its oracle's products."""
        return max(map(math.prod, self.shapes)), sum(map(math.prod, self.shapes))

    def _needs(self, m, k):
        uses = {
            "given-scale": self.rule == "given",
            "dynamic-tensor-scale": self.format == "fp8-tensor" and self.rule != "given",
            "power-of-two-scales": self.rule == "power-of-two" and has_fp32_scales(self.format),
        }
        return Needs(self.features(uses), self.dtype, formats=[self.format], sizes={"m": m, "k": k})

    @property
    def needs(self):
        return self._needs(self.m, self.k)

    def unavailable_on(self, target):
        if self.rule == "given" and self.format != "fp8-tensor":
            return "only the scale of fp8-tensor can be given"
        return lacks_fp8([self.format], target)


def draw_quantize_case(choose, context):
    scope = context.scope
    format = choose(inside(QUANTIZED, scope.formats))
    other_rule = {"fp8-tensor": "given", "fp8-group": "power-of-two"}.get(format)
    return QuantizeCase(
        m=choose([1, 2, 3, 7, 8, 17, 33]),
        k=raised_into(scope, "k", choose([128, 32, 96, 256, 288, 1056, 2880])),
        format=format,
        rule=choose([None, other_rule]),
        pattern=choose(["mixed", *KINDS]),
        dtype=choose(inside(DTYPES, scope.dtypes)),
        **draw_serving(choose, scope),
    )


def _exponent_ranges(case, quantizer, whole):
    """Of a block's largest magnitude: the usual one, and the widest."""
    if case.rule == "given":  # some elements saturate, or nearly all
        fills = math.log2(whole * quantized.largest(quantizer.element))
        return (fills, fills + 3), (fills + 2, fills + 9)
    if case.format == "nvfp4":  # from a scale of 0 to one that saturates
        unit = math.log2(6 * whole)
        return (unit - 6, unit + 8), (unit - 12, unit + 11)
    if case.dtype == "float16":
        return (-4, 8), (-24, 15)
    return (-12, 12), (-124 if case.format.startswith("mx") else -60, 127)


def draw_input(case, quantizer, whole, rows, depth, draws):
    """Each block has one peak, at any place and of either sign, and is of one of the KINDS."""
    dtype, kind = getattr(torch, case.dtype), FLOATS[quantizer.element]
    limit, info = quantizer.limit or quantized.largest(quantizer.element), torch.finfo(dtype)
    order = draws.uniform(0, 1, rows, depth)
    last = quantized.block_maxima(order, case.format)

    def spread(per_block):
        return quantized.spread(per_block, case.format, rows, depth)

    def pick(options, *shape):
        places = draws.uniform(0, len(options), *shape).long()
        return torch.as_tensor(options, dtype=torch.float64)[places]

    def nudged(x):
        """To a neighbour in the input's type, or not at all."""
        return x + pick([0, 0, 1, -1], *x.shape) * info.eps * x.log2().floor().exp2()

    kinds = [0, 0, 1, 1, 2, 2, 3] if case.pattern == "mixed" else [KINDS.index(case.pattern)]
    kinds = pick(kinds if last.numel() > 1 else kinds[:6], *last.shape)
    usual, widest = (
        draws.uniform(*x, *last.shape) for x in _exponent_ranges(case, quantizer, whole)
    )
    is_far = (draws.uniform(0, 1, *last.shape) < 0.25) & (case.rule != "given")
    low, high = _exponent_ranges(case, quantizer, whole)[1]
    widest = widest.where(~is_far, pick([low, high], *last.shape))
    steps = whole if case.rule == "given" else (usual - math.log2(limit)).round().exp2()
    peaks = usual.exp2().where(kinds != 1, limit * steps)
    peaks = peaks.where(kinds != 2, nudged(pick(_EDGES, *last.shape)) * widest.round().exp2())
    peaks = peaks.where(kinds != 3, 0).clamp(max=info.max)

    ladder = torch.cat(
        [kind.midpoints()[:-1], kind.midpoints()[:-1], kind.values()[: kind.finite_codes]]
    )
    ties = (nudged(pick(ladder, rows, depth)) / limit).clamp(max=1)
    parts = ties.where(spread(kinds) == 1, (draws.normal(rows, depth).abs() / 5).clamp(max=0.9))
    x = parts.where(order != spread(last), 1) * spread(peaks) * pick([1, -1], rows, depth)
    return x.where(x.abs() >= 2.0**-126, 0).to(dtype)  # GPUs may flush what is smaller
