"""The properties on which these two operations change their path, and how they are crossed."""

from suite.common.axes import DROPPED_ROWS, PAGED, Crossing, classes, listed, setting, values
from suite.common.batch_axes import batch_axes
from suite.common.drawing import DTYPES

_VERIFY = (2, 3, 4, 8)


def _remainder(over):
    """Of each prefill that is longer than a few tokens, from a multiple of 64."""

    def moved(case):
        more = [(over - new) % 64 * (new > 2 * _VERIFY[-1]) for new, _ in case.requests]
        pairs = zip(case.requests, more, strict=True)
        return case.but(requests=tuple((new + n, end + n) for (new, end), n in pairs))

    return moved


def _equal(case):
    longest = max(new for new, _ in case.requests)
    return case.but(requests=tuple((longest, end - new + longest) for new, end in case.requests))


def _then(case):
    """The next step reads what this one stored, with the kernel that an engine would use."""
    return case.but(then=("verify" if case.step == "verify" else "decode",))


_BATCH = batch_axes(
    verify=_VERIFY, prefill=(9, 40, 150, 1100), contexts=(0, 1, 7), counts=(1, 4, 19, 70, 300)
)
_STEPS = {
    "step": {
        "decode": setting(step="decode", requests=((1, 40), (1, 2), (1, 8))),
        "verify": setting(step="verify", requests=((4, 7), (2, 5), (1, 2))),
        "prefill": setting(step="prefill", requests=((70, 75), (19, 19))),
        "mixed": setting(step="prefill", requests=((1, 9), (2, 2), (67, 67), (1, 1), (12, 23))),
    },
    **_BATCH,
    "remainder": {"ragged": setting()} | classes(_remainder, whole=0, one_over=1, one_short=-1),
    "order": _BATCH["order"] | {"equal-lengths": _equal},
    "drafts": values("drafts", 0, 3),
    "steps": {"one": setting(), "two": _then},
    "dtype": listed("dtypes", "dtype", *DTYPES),
}
_SERVING = PAGED | {"padding": DROPPED_ROWS}


def _rule_cost(case):
    (key_dim, value_dim), count = case.dims, len(case.requests)
    size = case.heads[1] * key_dim * value_dim
    stores = case.tokens if case.step == "verify" else count
    chunks = sum(-(-new // 64) for new, _ in case.requests) * (case.step == "prefill")
    elements = size * (max(16, count * case.slots) + 4 * stores + 3 * chunks)
    elements += case.tokens * case.heads[1] * (key_dim + value_dim) * 12 + 3e4 * chunks
    return elements * (1 + len(case.then)) / 1e7


RULE_AXES = {
    **_STEPS,
    "key heads": classes(lambda n: lambda case: case.but(heads=(n, n)), 1, 2, 3, 16),
    "group": classes(
        lambda n: lambda case: case.but(heads=(case.heads[0], case.heads[0] * n)), 1, 2, 3, 4
    ),
    "head size": listed(
        "head_sizes", "head_size", **{"64-by-32": (64, 32), "128": 128, "96-by-192": (96, 192)}
    ),
    "state": values("half_state", fp32=False, **{"16-bit-state": True}),
    "gates": values("gates", "usual", "extreme", "weak"),
    "scale": values("scale", usual=None, other=0.5),
    "views": values("packed", apart=False, packed=True),
    **_SERVING,
}
RULE_CROSSING = Crossing(
    rows=100,
    main=("step", "requests", "group", "state"),
    cost=_rule_cost,
    builds=8,
    built=("dtype", "head size", "state"),
)

CONV_AXES = {
    **_STEPS,
    "channels": values("channels", 48, 320, 2064, 8192),
    "taps": values("taps", 2, 3, 4),
    "bias": values("bias", unbiased=False, bias=True),
    "activation": values("silu", linear=False, silu=True),
    "state": values("channels_last", columns_last=False, channels_last=True),
    **_SERVING,
}
CONV_CROSSING = Crossing(
    rows=70,
    main=("step", "requests", "taps", "state"),
    cost=lambda case: (
        case.channels
        * (case.tokens * 12 + max(16, len(case.requests) * case.slots) * (case.taps + case.slots))
        * (1 + len(case.then))
        / 1e7
    ),
    builds=6,
    built=("dtype", "taps", "bias", "state"),
)
