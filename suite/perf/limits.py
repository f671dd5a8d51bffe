"""How slow a kernel may be: against the floor, and against its record."""

from infercts.results.speed import kernel_time

# A run's noise cannot show that cards of one model differ, as H100s do by up to 5%.
CARD_SPREAD = 0.06
MOST_NOISE = 0.08  # of the time; with more, a slowdown of 15% could hide


def share_on(card, must_reach):
    """An H200 has an H100's compute units and a lower floor, so some kernels reach less of it."""
    names = *card.description.split(), card.name
    return next((must_reach[name] for name in names if name in must_reach), None)


def objection(figures, record, must_reach):
    """Why a case's figures fail, or None. `record` is its earlier figures.

    `must_reach` is a fraction of the floor's speed, or None.
    """
    took, noise, floor = (figures[f"{x}microseconds"] for x in ("", "noise_", "floor_"))
    if must_reach and floor / took < must_reach:
        return (
            f"{took:.1f} µs reaches {floor / took:.0%} of the floor; it must reach {must_reach:.0%}"
        )
    was = record["microseconds"]
    allowed = was * (1 + CARD_SPREAD) + min(noise, MOST_NOISE * was)
    if kernel_time(figures) and took > allowed:
        return (
            f"{took:.2f} µs (noise {noise:.2f}) is {took / was - 1:.0%} slower than its "
            f"record of {was:.2f}; {allowed:.2f} is allowed"
        )
    return None
