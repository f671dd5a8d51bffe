"""The batches and serving conditions that both operations meet, as fields of a case."""

from infercts.protocol import Condition
from suite.common.case import CONTIGUOUS, PLAIN


def _both(*lengths):
    """Each length with a state, and then without one."""
    return tuple((new, new + cached) for new in lengths for cached in (5, 0))


def _step(step, requests, **fields):
    return {"step": step, "requests": tuple(requests), **fields}


STEPS = {
    "decode": _step("decode", [(1, 40), (1, 7), (1, 8)]),
    "verify": _step("verify", [(4, 6), (1, 4), (3, 3), (2, 3)]),
    "prefill": _step("prefill", [(131, 140), (1, 1), (66, 66), (2, 9)]),
}
BATCHES = {
    "no-tokens": _step("prefill", [(0, 0)]),
    "no-rows-at-all": _step("prefill", [(0, 0)], off=(Condition.PADDING,)),
    "one-decode": _step("decode", [(1, 9)], off=PLAIN),
    "one-prefill": _step("prefill", [(128, 128)], off=PLAIN),
    "decode-beside-unused-drafts": STEPS["decode"] | {"drafts": 3},
    "prefill-beside-unused-drafts": _step("prefill", _both(1, 2, 7), drafts=3),
    "prefills-of-one-token": _step("prefill", _both(1, 1), off=PLAIN),
    "prefills-shorter-than-the-taps": _step("prefill", _both(1, 2, 3, 4)),
    "prefills-around-16": _step("prefill", _both(15, 16, 17)),
    "prefills-around-32": _step("prefill", _both(31, 32, 33)),
    "prefills-around-64": _step("prefill", _both(63, 64, 65)),
    "prefills-around-128": _step("prefill", _both(127, 128, 129)),
    "prefills-around-256": _step("prefill", _both(255, 257)),
    "no-prefill-has-a-state": _step("prefill", [(70, 70), (3, 3)]),
    "first-prefill-has-no-state": _step("prefill", [(9, 9), (70, 80)], off=PLAIN),
    "every-accepted-count": _step("verify", [(n, n + m) for n in (1, 2, 4) for m in range(4)]),
    "verify-of-one-token": _step("verify", [(1, 1 + m) for m in range(4)], drafts=3, off=PLAIN),
    "verify-with-no-drafts": _step("verify", [(1, 1), (1, 5)]),
    "verify-of-17-tokens": _step("verify", [(17, 33), (9, 17)]),
    # A step of as many tokens as requests is not always a decode.
    "as-many-tokens-as-requests": _step("prefill", [(2, 5), (0, 0), (1, 1)], off=PLAIN),
    "prefill-then-decodes": _step("prefill", _both(2, 67), then=("decode",) * 4),
    "prefill-in-three-parts": _step("prefill", [(63, 63), (1, 1)], then=("prefill",) * 2),
    "prefill-then-verifies": _step("prefill", _both(1, 18), drafts=3, then=("verify",) * 4),
    "verify-then-decode-then-prefill": STEPS["verify"] | {"then": ("decode", "prefill")},
}
_CONDITIONS = {
    "plain": {"off": PLAIN},
    "contiguous": {"off": CONTIGUOUS},
    "stale-states": {"off": (Condition.POISON,)},
    "odd-strides": {"also": (Condition.ODD_STRIDES,)},
    "reuse": {"also": (Condition.REUSE,)},
    "padding-between-real-rows": {"dropped": (0, 2)},
    "inputs-at-huge-offsets": {"far": "inputs", "off": (Condition.PADDING,)},
    "out-at-huge-offsets": {"far": "out", "off": (Condition.PADDING,)},
}
SERVING = {
    f"{step}-{name}": STEPS[step] | fields for step in STEPS for name, fields in _CONDITIONS.items()
}
# These need small heads or few channels.
CROWDS = {
    "1100-decodes": _step("decode", [(1, 9)] * 1100),
    "300-verifies": _step("verify", [(1 + n % 3, 3 + n % 7) for n in range(300)]),
    "300-prefills": _step("prefill", [(1 + n % 5, 1 + n % 5 + n % 3) for n in range(300)]),
    "prefill-behind-140-decodes": _step("prefill", [*[(1, 9)] * 140, (130, 131)]),
    **{
        f"{step}-slots-past-16-bits": fields | {"first_slot": 2**16 - 4, "off": CONTIGUOUS}
        for step, fields in STEPS.items()
    },
}
