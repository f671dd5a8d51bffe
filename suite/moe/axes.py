"""The properties on which routers and experts change their path, and how they are crossed."""

from infercts.protocol.moe import SCORES
from suite.common.axes import PADDING, REUSE, STRIDES, Crossing, classes, listed, setting, values
from suite.common.drawing import DTYPES
from suite.moe.case import FORMATS, GLUS
from suite.moe.routing import LOGIT_TYPES


def _chosen(count):
    return lambda case: case.but(chosen=min(count, case.experts))


def _grouped(groups, kept, bias=None):
    """The experts grow to whole groups of two or more, and enough groups are kept."""

    def change(case):
        members = max(2, -(-case.experts // groups))
        enough = max(kept, -(-case.chosen // members))
        case = case.but(bias=case.bias or bias)
        return case.but(experts=groups * members, groups=groups, kept_groups=enough)

    return change


ROUTE_AXES = {
    "step": values("tokens", decode=1, batch=11, prefill=150),
    "more tokens": classes(lambda n: lambda case: case.but(tokens=case.tokens * n), 1, 4, 29),
    "experts": values("experts", 64, 8, 32, 60, 128, 160, 256, 384, 512),
    "chosen": classes(_chosen, 6, 1, 2, 4, 8, 10, 22),
    "score": values("score", *SCORES),
    "bias": values(
        "bias", none=None, bias="small", deciding="deciding", negative="negative", large="large"
    ),
    "groups": {
        "none": setting(),
        "groups": _grouped(8, 4, "small"),
        "unbiased-groups": _grouped(4, 2),
    },
    "renormalizing": values("renormalize", raw=False, renormalized=True),
    "scale": values("scale", 1.0, 2.5),
    "padding": values("padding", none=False, padding_rows=True),
    "logits": values("pattern", "normal", "close", "few-values", "wide", "low", "lone-best"),
    "dtype": listed("dtypes", "dtype", *LOGIT_TYPES),
    "strides": STRIDES,
    "buffers": REUSE,
}
ROUTE_CROSSING = Crossing(
    rows=60,
    main=("step", "score", "bias", "groups", "renormalizing"),
    cost=lambda case: case.tokens * case.experts / 6e5,
    builds=16,
    built=("experts", "groups", "dtype"),
)


def _any_scales(case):
    return case.but(pattern="selector", any_scales=True, format=case.format or "fp8-block")


def _cost(case):
    weights = case.live_experts * (3 * (case.hidden or 256) * (case.width or 160) + 2e4)
    rows = case.tokens * (case.chosen + 2) * ((case.hidden or 256) + (case.width or 160))
    return (weights + rows * (1 if case.is_lattice else 6)) / (6e6 if case.is_lattice else 3e6)


AXES = {
    "step": values("tokens", decode=1, batch=7, prefill=70),
    "more tokens": classes(lambda n: lambda case: case.but(tokens=case.tokens * n), 1, 4, 19),
    "experts": values("experts", 4, 1, 9, 32, 130),
    "chosen": classes(_chosen, 2, 1, 4, 6, 8, 10),
    "load": values("load", "even", "skewed", "same"),
    "hidden": values("hidden", 128, 96, 256, 360, 1024),
    "width": values("width", 128, 32, 256, 288, 384),
    "format": listed("formats", "format", *FORMATS),
    "dtype": listed("dtypes", "dtype", *DTYPES),
    "glu": values("glu", **{name: GLUS[name] for name in GLUS}),
    "bias": values("bias", none=False, bias=True),
    "map": values("expert_map", none=None, expert_map="range", scattered_map="scattered"),
    "dropped": values("dropped", none=False, dropped_choices=True),
    "inputs": {
        "lattice": setting(),
        "selector": setting(pattern="selector", any_scales=False),
        "any-scales": _any_scales,
    },
    "strides": STRIDES,
    "padding": PADDING,
    "buffers": REUSE,
}
CROSSING = Crossing(
    rows=110,
    main=("step", "format", "glu", "bias", "map"),
    cost=_cost,
    builds=36,
    built=("format", "dtype", "hidden"),
)
