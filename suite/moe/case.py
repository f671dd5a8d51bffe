"""What describes a case of experts, and how one is drawn."""

import math
from typing import Literal

from infercts.protocol import OPERATIONS, Needs
from infercts.protocol.matmul import UNQUANTIZED
from suite.common.case import ServingCase
from suite.common.drawing import DTYPES, draw_serving, inside

FORMATS = OPERATIONS["experts"].formats
# By feature: alpha, beta and the limit.
GLUS = {
    "swiglu": (1.0, 0.0, None),
    "clamped-glu": (1.0, 0.0, 10.0),
    "gpt-oss-glu": (1.702, 1.0, 7.0),
    "any-glu": (1.25, 0.5, 3.0),
}
_WHOLE_BLOCKS = {"mxfp4": 32, "nvfp4": 16}
_HIDDEN, _WIDTH = 224, 160  # each has two blocks of 128, and the second is ragged
_MOST_INTERPRETED_TILES = 250


class ExpertsCase(ServingCase, frozen=True, kw_only=True):
    tokens: int = 7
    prefixes: tuple[int, ...] = ()  # further steps, each on so many of the first tokens
    experts: int = 4  # on this card
    live: int | None = None  # the most that get any row; None for all but one
    chosen: int = 2
    load: Literal["even", "skewed", "same", "elsewhere"] = "even"
    counts: tuple[int, ...] = ()  # in place of a load: each expert's rows, with one choice a token
    bias: bool = False
    expert_map: Literal["range", "scattered"] | None = None
    cards: int = 3  # among which a map shares the experts out
    dropped: bool = False  # whether some ids of real rows are -1
    # What holds NaN though it is used: every third token, or the first expert.
    spoiled: Literal["tokens", "expert"] | None = None
    pattern: Literal["lattice", "climbing", "selector", "normal"] = "lattice"
    # These four are for the last two patterns.
    gain: float = 1.0  # of x
    shift: int = 3  # x is larger by this power of two, and gate_up smaller
    signed_weights: bool = False  # whether some routing weights are 0 or negative
    subnormal_scales: bool = False  # whether some of NVFP4's are subnormal or 0
    far: Literal["gate_up", "down", "scales", "x", "out"] = "gate_up"  # what reaches huge offsets
    first_expert: int = 0  # so many come before these, in memory that nothing touches
    unpacked: bool = False  # whether the planner is told that there are no FP4 matrix units
    # None leaves these to the backend's scope. A size grows to whole blocks of the format.
    hidden: int | None = None
    width: int | None = None
    format: str | None = None
    dtype: str | None = None
    glu: tuple[float, float, float | None] | None = None
    any_scales: bool | None = None  # whether fp8's scales may be other than powers of two

    @property
    def live_experts(self):
        usual = len(self.counts) or max(self.experts - 1, self.chosen, 2)
        return min(self.live or usual, self.experts)

    @property
    def is_large(self):
        slots = min(self.tokens * self.chosen, self.live_experts + self.tokens * self.chosen / 64)
        tiles = slots * math.ceil(self.hidden / 128) * math.ceil(self.width / 32) * 2
        tiles += self.tokens / 4 + self.experts + self.first_expert
        return tiles * (1 + len(self.prefixes)) > _MOST_INTERPRETED_TILES

    @property
    def cost(self):
        """The elements of its largest tensor, and its oracle's products, for `--cases`."""
        weights, pairs = 2 * self.width * self.hidden, self.tokens * self.chosen
        rows = self.tokens * max(
            self.experts * self.cards, self.chosen * (self.hidden + self.width)
        )
        return max((self.experts + self.first_expert) * weights, rows), 2 * pairs * weights

    def unavailable_on(self, target):
        lacks = self.format.startswith("fp8") and target.fp8 is None
        return f"{target.arch} has no fp8" if lacks else None

    def settled(self, context):
        scope = context.scope
        format = self.format or inside(FORMATS, scope.formats)[0]
        glus = [glu for name, glu in GLUS.items() if name not in scope.without]
        case = self.but(
            format=format,
            hidden=_size(self.hidden, _HIDDEN, format, scope.sizes.get("hidden")),
            width=_size(self.width, _WIDTH, format, scope.sizes.get("width")),
            dtype=self.dtype or inside(DTYPES, scope.dtypes)[0],
            glu=self.glu or (glus or [GLUS["swiglu"]])[0],
        )
        if self.counts:
            case = case.but(tokens=sum(self.counts), experts=len(self.counts), chosen=1)
        if case.is_lattice and not case.has_a_lattice:
            case = case.but(pattern="selector")
        wanted = "any-scales" not in scope.without if self.any_scales is None else self.any_scales
        return case.but(any_scales=wanted and format.startswith("fp8") and not case.is_lattice)

    @property
    def is_lattice(self):
        return self.pattern in ("lattice", "climbing")

    @property
    def flat_gate(self):
        """A power of two at which the sigmoid is 1, or nearly."""
        return 2.0 ** math.floor(math.log2(min(self.glu[2] or 32, 32)))

    @property
    def has_a_lattice(self):
        alpha, beta, limit = self.glu
        fits = alpha * self.flat_gate > 6 and beta in (0, 1) and (limit or math.inf) >= 5
        return fits and self.hidden >= 8

    @property
    def needs(self):
        alpha, beta, _ = self.glu
        named = [name for name, glu in GLUS.items() if glu == self.glu]
        glu = named[0] if named else "clamped-glu" if (alpha, beta) == (1, 0) else "any-glu"
        uses = {
            glu: True,
            "bias": self.bias,
            "expert-map": self.expert_map,
            "scattered-map": self.expert_map == "scattered",
            "dropped-choices": self.dropped,
            "any-scales": self.any_scales,
            "poison": self.spoiled,
        }
        sizes = {name: getattr(self, name) for name in ("tokens", "chosen", "hidden", "width")}
        sizes["experts"] = self.experts + self.first_expert
        return Needs(self.features(uses), self.dtype, formats=(self.format,), sizes=sizes)


def _size(given, usual, format, limit):
    multiple = _WHOLE_BLOCKS.get(format, 1)
    if given is None and limit and limit.when in (None, format):
        usual = limit.one_of[0] if limit.one_of else max(usual, limit.least or 0)
        multiple = math.lcm(multiple, limit.multiple_of or 1)
    return math.ceil((given or usual) / multiple) * multiple


def draw_case(choose, context):
    """`choose` picks from a list, whose simplest option comes first."""
    scope = context.scope

    def allowed(options):
        return choose([x for name, x in options.items() if name not in scope.without] or [None])

    experts, has_map = choose([2, 1, 3, 5, 8]), allowed({"": False, "expert-map": True})
    format = choose(inside(FORMATS, scope.formats))
    return ExpertsCase(
        tokens=choose([1, 2, 3, 7, 16, 17, 33]),
        experts=experts,
        chosen=min(choose([1, 2, 3, 4]), experts),
        load=choose(["even", "skewed", "same"]),
        bias=allowed({"": False, "bias": True}),
        expert_map=allowed({"": "range", "scattered-map": "scattered"}) if has_map else None,
        dropped=allowed({"": False, "dropped-choices": True}),
        pattern=choose(["lattice", "selector"]),
        hidden=choose([32, 128, None, 256, 40 if format == UNQUANTIZED else 48]),
        width=choose([32, 128, None, 64, 72]),
        format=format,
        dtype=choose(inside(DTYPES, scope.dtypes)),
        glu=allowed(GLUS),
        **draw_serving(choose, scope),
    )
