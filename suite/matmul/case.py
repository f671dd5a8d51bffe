"""What describes a matmul case, and how one is drawn."""

import math
from typing import Literal

from infercts.protocol import Needs
from infercts.protocol.matmul import FORMATS, UNQUANTIZED
from suite.common.case import ServingCase
from suite.common.drawing import DTYPES, draw_serving, inside

Format = Literal["fp8-tensor", "fp8-row", "fp8-group", "fp8-block", "mxfp8", "mxfp4", "nvfp4"]
Pattern = Literal["lattice", "one-hot", "one-hot-weights", "noise", "positive", "ballast"]
WEIGHTS = ("fp8-block", "fp8-tensor", "fp8-row", "mxfp8", "mxfp4", "nvfp4", "fp8-group")
# The fields of a case for each pair of operands. The crossings have the rarer pairs too.
EVERY_FORMAT = {
    UNQUANTIZED: {"weights": UNQUANTIZED},
    **{name: {"weights": name, "weight_only": False} for name in WEIGHTS[:-1]},
    **{
        f"weight-only-{name}": {"weights": name, "weight_only": True}
        for name in WEIGHTS[:-1]
        if name != "fp8-tensor"
    },
}
_MOST_INTERPRETED_STEPS = 150


def has_fp32_scales(format):
    return format in FORMATS and FORMATS[format].scale == "fp32"


def _usual_partner(weights):
    """The activations' format that a scope takes in with these weights."""
    return "fp8-group" if weights == "fp8-block" else weights


def depth_in(format, k):
    """MX and NVFP4 have only whole blocks."""
    block = 1 if format not in FORMATS or has_fp32_scales(format) else FORMATS[format].columns
    return k + -k % block


def raised_into(scope, name, size):
    """A size that a case leaves open grows to one that the scope allows, if there is one near."""
    limit = scope.sizes.get(name)
    if limit and limit.one_of:
        return min(limit.one_of, key=lambda allowed: abs(allowed - size))
    size = max(size, (limit and limit.least) or 0)
    return size + -size % ((limit and limit.multiple_of) or 1)


def lacks_fp8(formats, target):
    uses_fp8 = any(has_fp32_scales(format) for format in formats)
    return f"{target.arch} has no fp8" if uses_fp8 and target.fp8 is None else None


class MatmulCase(ServingCase, frozen=True, kw_only=True):
    m: int
    pattern: Pattern = "lattice"
    bias: bool = False
    any_scales: bool = False  # if not, all scales are powers of two
    wide: bool = False  # whether the two operands' magnitudes lie far apart, and near their limits
    fp32_out: bool = False
    batch: int | None = None
    then: tuple[tuple[int, int, int], ...] = ()  # the M, N and K of further calls; 0 for the same
    then_on_gpu: tuple[int, ...] = ()  # the M of calls that would take a CPU too long
    far: Literal["w", "a", "out"] = "w"  # what reaches huge offsets
    # None leaves these to the backend's scope.
    n: int | None = None
    k: int | None = None
    weights: Format | Literal["16-bit"] | None = None
    activations: Format | None = None  # if they are quantised
    weight_only: bool | None = None
    dtype: str | None = None

    @property
    def shapes(self):
        return (self.m, self.n, self.k), *self.then

    @property
    def formats(self):
        """Of a and w. None is the 16-bit type."""
        return self.activations, None if self.weights == UNQUANTIZED else self.weights

    @property
    def is_large(self):
        steps = sum(math.prod((-(-m // 64), -(-n // 32), -(-k // 256))) for m, n, k in self.shapes)
        return steps * (self.batch or 1) > _MOST_INTERPRETED_STEPS

    def settled(self, context):
        scope = context.scope
        usual = UNQUANTIZED if self.batch or self.fp32_out else inside(WEIGHTS, scope.formats)[0]
        weights = self.weights or self.activations or usual
        weight_only = self.weight_only
        if weight_only is None:
            weight_only = "both-quantized" in scope.without and not self.activations
        partner = self.activations or _usual_partner(weights)
        case = self.but(
            n=self.n or raised_into(scope, "n", 208),
            k=depth_in(weights, self.k or raised_into(scope, "k", 416)),
            weights=weights,
            bias=self.bias and not self.batch,
            activations=None if weight_only or weights == UNQUANTIZED else partner,
            weight_only=weight_only and weights != UNQUANTIZED,
            dtype=self.dtype or inside(DTYPES, scope.dtypes)[0],
            any_scales=self.any_scales and (has_fp32_scales(weights) or weights == "nvfp4"),
        )
        case._refuse_other_pairs()
        later = [(m, n or case.n, depth_in(weights, k or case.k)) for m, n, k in self.then]
        fitting = [x for x in later if not scope.leaves_out(case._needs(*x))]
        on_gpu = [
            m for m in self.then_on_gpu if not scope.leaves_out(case._needs(m, case.n, case.k))
        ]
        return case.but(then=tuple(fitting), then_on_gpu=tuple(on_gpu))

    def _refuse_other_pairs(self):
        """A user's own case may name any."""
        whole_rows = {self.activations, self.weights} <= {"fp8-tensor", "fp8-row"}
        if self.activations not in (None, _usual_partner(self.weights)) and not whole_rows:
            raise ValueError(
                f"activations in {self.activations} cannot meet {self.weights} weights"
            )
        if (self.batch or self.fp32_out) and self.weights != UNQUANTIZED:
            raise ValueError("`batch` and `fp32_out` need 16-bit weights")

    @property
    def cost(self):
        """The elements of its largest tensor, and the products that a CPU would compute."""
        shapes = (*self.shapes, *((m, self.n, self.k) for m in self.then_on_gpu))
        largest = max(math.prod(sorted(shape)[1:]) for shape in shapes)
        return largest * (self.batch or 1), sum(map(math.prod, self.shapes)) * (self.batch or 1)

    def _needs(self, m, n, k):
        uses = {
            "both-quantized": self.activations,
            "weight-only": self.weight_only,
            "bias": self.bias,
            "any-scales": self.any_scales and has_fp32_scales(self.weights),
            "fp32-output": self.fp32_out,
            "batched": self.batch,
        }
        is_usual = self.activations in (None, _usual_partner(self.weights))
        formats = [self.weights] if is_usual else [self.weights, self.activations]
        sizes = {"m": m, "n": n, "k": k}
        return Needs(self.features(uses), self.dtype, formats=formats, sizes=sizes)

    @property
    def needs(self):
        return self._needs(self.m, self.n, self.k)

    def unavailable_on(self, target):
        return lacks_fp8(self.formats, target)


def draw_case(choose, context):
    """`choose` picks from a list, whose simplest option comes first."""
    scope = context.scope

    def optional(feature):
        return feature not in scope.without and choose([False, True])

    return MatmulCase(
        m=choose([1, 2, 3, 7, 16, 17, 31, 64, 65, 130]),
        n=raised_into(scope, "n", choose([16, 48, 64, 128, 144, 272])),
        k=raised_into(scope, "k", choose([128, 32, 96, 256, 288, 640])),
        weights=choose(inside([*WEIGHTS, UNQUANTIZED], scope.formats)),
        weight_only=optional("weight-only") or None,
        pattern=choose(["lattice", "one-hot", "one-hot-weights", "noise"]),
        bias=optional("bias"),
        any_scales=optional("any-scales"),
        dtype=inside(DTYPES, scope.dtypes)[0],
        **draw_serving(choose, scope),
    )
