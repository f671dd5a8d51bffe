"""The axes of a batch, for any case that has `requests`. They follow the axis "step".

A step is a few requests. Its first has the longest context, and these axes shape it and add to it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from suite.common.axes import Axis, Change, classes
from suite.common.batching import Requests

# The cached tokens of added requests. Their period is odd, so an index that wraps meets another.
_ADDED = (3, 0, 16, 31, 1, 9, 47)
REPEAT_PERIOD = len(_ADDED)


def _on_requests(change: Callable[[Requests], Sequence[tuple[int, int]]]) -> Change:
    return lambda case: case.but(requests=tuple(change(case.requests)))


def _each(change: Callable[..., Sequence[tuple[int, int]]], *plain: Any, **named: Any) -> Axis:
    return classes(lambda value: _on_requests(partial(change, value)), *plain, **named)


def batch_axes(
    *,
    verify: Sequence[int],
    prefill: Sequence[int],
    contexts: Sequence[int],
    counts: Sequence[int],
) -> dict[str, Axis]:
    """`verify` and `prefill` are four counts of new tokens each, in rising order."""
    lengths = zip(verify, prefill, strict=True)
    named = dict(zip(("fewest", "few", "many", "most"), lengths, strict=True))
    return {
        "new tokens": _each(partial(_new_tokens, verify[-1]), **named),
        "context": _each(partial(_context, verify[-1]), *contexts),
        "remainder": _each(_remainder, ragged=37, whole=0, one_over=1, one_short=-1),
        "requests": _each(partial(_count, prefill[0]), *counts),
        "order": {
            "longest-first": _on_requests(lambda them: them),
            "longest-last": _on_requests(lambda them: them[::-1]),
            "longest-inside": _on_requests(_rotated),
            "equal-lengths": _on_requests(_equal),
        },
    }


def _new_tokens(longest_verify: int, lengths: tuple[int, int], requests: Requests) -> Requests:
    """For the longest verifications and the longest prefill. Shorter ones stay shorter."""
    (verify, prefill), counts = lengths, [new for new, _ in requests]
    verifying = max((new for new in counts if new <= longest_verify), default=1)

    def resized(new: int) -> int:
        if new > longest_verify:
            return prefill if new == max(counts) else new
        return verify if new == verifying > 1 else min(new, verify - 1)

    return tuple((resized(new), end - new + resized(new)) for new, end in requests)


def _context(longest_verify: int, cached: int, requests: Requests) -> Requests:
    """The first request's cached tokens, and the most for any other. 0 is for all prefills too."""
    (first, _), *others = requests

    def most(new: int) -> int:
        return cached or 5 * (new <= longest_verify)

    return (first, first + cached), *((n, min(end, n + most(n))) for n, end in others)


def _remainder(remainder: int, requests: Requests) -> Requests:
    """Each request with a context ends so far from a multiple of a tile that suits its length."""

    def moved(end: int) -> int:
        tile = 256 if end > 200 else 64 if end > 40 else 16
        over = remainder % tile
        return end + (over - end) % tile

    return tuple((new, moved(end) if end > new else end) for new, end in requests)


def _count(shortest_prefill: int, count: int, requests: Requests) -> Requests:
    """Added requests are of the same kinds, but short. One alone keeps the kind of the step."""
    if count == 1:
        (first, end), new = requests[0], max(new for new, _ in requests)
        return ((new, end - first + new),)
    kinds = [min(new, shortest_prefill) for new, _ in requests]
    added = [(kinds[n % len(kinds)], cached) for n, cached in enumerate(_ADDED)]
    period = tuple((new, new + cached) for new, cached in added)
    return (requests + period * (count // REPEAT_PERIOD + 1))[:count]


def _rotated(requests: Requests) -> Requests:
    cut = len(requests) // 3 + 1
    return requests[cut:] + requests[:cut]


def _equal(requests: Requests) -> Requests:
    """All end where the longest does, as in a benchmark."""
    longest = max(end for _, end in requests)
    return tuple((new, longest) for new, _ in requests)


def reaching(case: Any, tokens: int) -> Any:
    """With the longest request at least so long. It keeps its remainder, and its equals."""
    longest = max(end for _, end in case.requests)
    more = max(0, -((longest - tokens) // 256) * 256)
    return case.but(requests=tuple((n, end + more * (end == longest)) for n, end in case.requests))
