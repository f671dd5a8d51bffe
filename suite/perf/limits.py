"""How slow a kernel may be: against the floor, and against its record."""

from fnmatch import fnmatch

from infercts.results.speed import kernel_time

# A run's noise cannot show that cards of one model differ, as H100s do by up to 5%.
CARD_SPREAD = 0.06
MOST_NOISE = 0.08  # of the time; with more, a slowdown of 15% could hide

# The least share of the floor for the builtin kernels, by the first pattern that fits, and below
# what an H100 reaches. Work of a few microseconds is bound by latency, not by the floor.
_LEAST_SHARES = {
    "sm90": {
        "attention-1x128K": 0.8,
        "attention-64*": 0.8,
        "attention-8x8K": 0.75,
        "attention-diffkv-*": 0.75,
        "attention-*": 0.35,
        "logits-*": 0.4,
        "layer-*": 0.15,
        "topk-*-2048x*": 0.5,
        "topk-*": 0.07,
        "sconv-1x8192": 0.7,
        "q-quantize-8192": 0.5,
        "*": 0.2,
    }
}


def least_share(target, name):
    shares = _LEAST_SHARES.get(target, {})
    return next((share for pattern, share in shares.items() if fnmatch(name, pattern)), None)


def objection(figures, record, share):
    """Why a case's figures fail, or None. `record` is its earlier figures; `share` may be None."""
    took, noise, floor = (figures[f"{x}microseconds"] for x in ("", "noise_", "floor_"))
    if share and floor / took < share:
        return f"{took:.1f} µs reaches {floor / took:.0%} of the floor, and {share:.0%} is due"
    was = record["microseconds"]
    allowed = was * (1 + CARD_SPREAD) + min(noise, MOST_NOISE * was)
    if kernel_time(figures) and took > allowed:
        return (
            f"{took:.2f} µs (noise {noise:.2f}) is {took / was - 1:.0%} slower than its "
            f"record of {was:.2f}; {allowed:.2f} is allowed"
        )
    return None
