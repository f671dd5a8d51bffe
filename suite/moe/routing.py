"""A routing case, its logits, and how a choice of experts is judged."""

from typing import Literal

import torch

from infercts import Routing
from infercts.harness.cases.checks import Mismatch, assert_within, first_true
from infercts.harness.cases.steps import Step
from infercts.protocol import Needs
from infercts.protocol.moe import SCORES
from reference import routing as oracle
from suite.common.case import ServingCase
from suite.common.drawing import Draws, draw_serving, inside

LOGIT_TYPES = ("float32", "bfloat16", "float16")
# Each changes normal logits z [T, E], given a draw u of the same shape from 0 to 1.
PATTERNS = {
    "normal": lambda z, u: z,
    "close": lambda z, u: 0.5 + z / 2**12,  # 16-bit scores would tie
    "equal": lambda z, u: z[:, :1].expand_as(z),
    "few-values": lambda z, u: z.round(),
    "wide": lambda z, u: z * 30,  # exp overflows, and most scores underflow
    "high": lambda z, u: z + 200,
    "low": lambda z, u: z - 12,
    "vanishing": lambda z, u: z - 200,  # a sigmoid's sum is 0
    "masked": lambda z, u: z.masked_fill((u < 0.3) & (u > u.amin(1, keepdim=True)), -torch.inf),
    "rising": lambda z, u: z.sort(1).values,
    "falling": lambda z, u: z.sort(1, descending=True).values,
    "one-lane": lambda z, u: z / 4 + 3 * (torch.arange(z.shape[1]) % 32 == 5) - 2,
    "lone-best": lambda z, u: z / 2 - 1 + 4 * (u == u.amax(1, keepdim=True)),
    "nan-rows": lambda z, u: z.masked_fill(torch.arange(len(z))[:, None] % 3 == 1, torch.nan),
    "infinite-rows": lambda z, u: z.masked_fill(torch.arange(len(z))[:, None] % 3 == 1, torch.inf),
    "one-nan": lambda z, u: z.masked_fill(u == u.amax(1, keepdim=True), torch.nan),
}
# The mean and the spread of a bias.
BIASES = {"small": (0, 0.1), "deciding": (0, 2), "negative": (-6, 0.1), "large": (8, 0.01)}


class RouteCase(ServingCase, frozen=True, kw_only=True):
    tokens: int = 11
    experts: int = 64
    chosen: int = 6
    groups: int = 1
    kept_groups: int = 1
    bias: Literal["small", "deciding", "negative", "large", "zero"] | None = None
    renormalize: bool = True
    scale: float = 1.0
    padding: bool = False  # whether some rows are marked as padding
    pattern: str = "normal"
    far: Literal["logits", "ids", "weights"] = "logits"
    # None leaves these two to the backend's scope.
    score: Literal["softmax", "sigmoid", "sqrt-softplus"] | None = None
    dtype: str | None = None

    @property
    def is_large(self):
        return self.tokens * self.chosen > 1000

    @property
    def cost(self):
        return self.tokens * max(self.experts, self.groups**2), 0

    def settled(self, context):
        scope = context.scope
        scores = [x for x in SCORES if x not in scope.without] or SCORES
        return self.but(
            score=self.score or scores[0], dtype=self.dtype or inside(LOGIT_TYPES, scope.dtypes)[0]
        )

    @property
    def needs(self):
        uses = {self.score: True, "bias": self.bias, "groups": self.groups > 1}
        uses["unbiased-groups"] = self.groups > 1 and not self.bias
        sizes = {name: getattr(self, name) for name in ("tokens", "experts", "chosen", "groups")}
        return Needs(self.features(uses | {"padding-rows": self.padding}), self.dtype, sizes=sizes)


def draw_route_case(choose, context):
    """`choose` picks from a list, whose simplest option comes first."""
    scope = context.scope

    def optional(feature, options):
        return options[0] if feature in scope.without else choose(options)

    groups = optional("groups", [1, 1, 2, 4, 8])
    members, kept = choose([8, 2, 5, 16, 32]), choose(range(1, groups + 1))
    return RouteCase(
        tokens=choose([1, 2, 5, 17, 33]),
        experts=groups * members,
        chosen=min(choose([1, 2, 4, 6, 8, 10]), kept * members),
        groups=groups,
        kept_groups=kept,
        bias=optional("bias", [None, *BIASES]),
        renormalize=choose([False, True]),
        scale=choose([1.0, 2.5]),
        padding=optional("padding-rows", [False, True]),
        pattern=choose(list(PATTERNS)),
        score=choose([x for x in SCORES if x not in scope.without] or SCORES),
        dtype=choose(inside(LOGIT_TYPES, scope.dtypes)),
        **draw_serving(choose, scope),
    )


class RouteProblem:
    def __init__(self, case, seed, context):
        self.case, draws, shape = case, Draws(seed), (case.tokens, case.experts)
        logits = PATTERNS[case.pattern](1.5 * draws.normal(*shape), draws.uniform(0, 1, *shape))
        self.logits, self.bias, self.padding = logits.to(getattr(torch, case.dtype)), None, None
        if case.bias:
            mean, spread = BIASES.get(case.bias, (0, 0))
            spread *= 8 / case.experts if case.score == "softmax" else 1
            self.bias = (mean + spread * draws.normal(case.experts)).float()
        if case.padding:  # the last row, and some among the real ones
            self.padding = (case.tokens - 1 - torch.arange(case.tokens)) % 4 == 0
            self.padding[:1] = False


class RouteStep(Step):
    def __init__(self, stage, problem, context):
        self._stage, self._problem, self._backend = stage, problem, context.backend
        case, logits, bias, padding = problem.case, problem.logits, problem.bias, problem.padding
        if padding is not None:
            # Some keep their logits, since a kernel may give NaN a weight of 0 in any row.
            is_blank = padding & (padding.cumsum(0) % 2 == 1)
            logits = torch.where(is_blank[:, None], stage.blank(logits.shape, logits.dtype), logits)
        self._routing = Routing(
            score=case.score,
            renormalize=case.renormalize,
            scale=case.scale,
            groups=case.groups,
            kept_groups=case.kept_groups,
            padding=None if padding is None else stage.input("padding", padding),
        )
        shape = case.tokens, case.chosen
        # An unwritten id must not look like the -1 of a padding row.
        unwritten = torch.full(shape, -2, dtype=torch.int32)
        self._arguments = (
            stage.input("logits", logits, far=case.far == "logits"),
            None if bias is None else stage.constant("bias", bias),
            stage.input("ids", unwritten, far=case.far == "ids", writable=True),
            stage.output("weights", shape, torch.float32, far=case.far == "weights"),
        )

    def launch(self, _):
        return self._backend.route(*self._arguments, self._routing)

    def check(self, _):
        problem, ids, weights = self._problem, self._stage.read("ids"), self._stage.read("weights")
        return judge_route(
            problem.logits, problem.bias, ids, weights, self._routing, problem.padding
        )


def judge_route(logits, bias, ids, weights, routing, padding=None):
    """On the host, for any logits. Raises Mismatch, or gives the fraction of the bound used."""
    tokens, experts = logits.shape
    is_real = torch.ones(tokens, 1, dtype=torch.bool) if padding is None else ~padding[:, None]

    def refuse(wrong, why):
        if wrong.any():
            row, column = first_true(wrong)
            raise Mismatch(f"token {row} has the ids {ids[row].tolist()}: {why(row, column)}")

    refuse(~is_real & (ids != -1), lambda *_: "a padding row must have -1")
    refuse(is_real & ((ids < 0) | (ids >= experts)), lambda *_: f"there are {experts} experts")
    places = ids.long().clamp(min=0)
    ordered = places.sort(1).values
    refuse(is_real & (ordered[:, 1:] == ordered[:, :-1]), lambda *_: "one is repeated")
    if not tokens:
        return 0.0

    scores = oracle.score_range(logits.double(), routing.score)
    low, high = oracle.ranking_range(*scores, None if bias is None else bias.double())
    is_chosen = torch.zeros(tokens, experts, dtype=torch.bool).scatter(1, places, True)
    groups, kept = routing.groups, routing.kept_groups
    sure, possible = oracle.kept_groups(low, high, groups, kept, bias is not None)
    used = is_chosen.view(tokens, groups, -1).any(2)
    refuse(is_real & used & ~possible, lambda _, group: f"group {group} is not among the best")
    too_many = (used | sure).sum(1, keepdim=True) > kept
    refuse(is_real & too_many, lambda *_: f"no {kept} best groups hold them all")
    rivals = (used | sure).repeat_interleave(experts // groups, 1) & ~is_chosen
    weakest = high.gather(1, places).amin(1, keepdim=True)
    refuse(
        is_real & rivals & (low > weakest),
        lambda row, rival: (
            f"expert {rival} is left out, though it ranks at {low[row, rival]:.8g} "
            f"or more, and one of those at {weakest[row, 0]:.8g} or less"
        ),
    )

    chosen = (end.gather(1, places) for end in scores)
    want, bound = oracle.weight_range(*chosen, routing.renormalize, routing.scale)
    is_free = is_real & want.isnan().any(1, keepdim=True)  # it chose a score that is NaN
    want, bound = (x.where(is_real & ~is_free, 0) for x in (want, bound))
    got = weights.masked_fill(is_free, 0)
    return assert_within("weights", got, want, bound, lambda at: f"expert {int(ids[at])}")
