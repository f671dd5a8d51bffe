"""Compares each card of a node with the others of its model, which ran the same cases."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import median_low

from infercts.results.compare import grown_margin
from infercts.results.records import Case, Outcome, Result
from infercts.results.speed import kernel_time

_LEAST_SLOWDOWN = 1.1  # healthy cards of one model differ by a few percent


def outliers(results: Mapping[str, Result]) -> dict[str, list[str]]:
    """How each card that stands out differs from most of its peers."""
    by_model: defaultdict[str, dict[str, Result]] = defaultdict(dict)
    by_name: defaultdict[str, dict[str, Result]] = defaultdict(dict)
    for card, result in results.items():
        device = result.stack.device
        by_name[f"{device.name} {device.arch}" if device else "cpu"][card] = result
        by_model[device.model if device else "cpu"][card] = result
    found: defaultdict[str, list[str]] = defaultdict(list)
    ranked = sorted(results, key=lambda card: results[card].rank)
    # A dead card has no model, and no cases to differ in.
    if len(ranked) > 1 and (worst := results[ranked[0]].headline) != results[ranked[1]].headline:
        found[ranked[0]].append(f"it alone is {worst}")
    # A partition, or a card that has lost units, differs in size. Its times then say nothing.
    for differences in *map(_by_size, by_name.values()), *map(_by_case, by_model.values()):
        for card, difference in differences:
            found[card].append(difference)
    return dict(found)


def _by_size(peers: Mapping[str, Result]) -> Iterator[tuple[str, str]]:
    devices = {card: result.stack.device for card, result in peers.items() if result.stack.device}
    for field in ("compute_units", "memory_bytes") if devices else ():
        sizes = {card: getattr(device, field) for card, device in devices.items()}
        usual = Counter(sorted(sizes.values(), reverse=True)).most_common(1)[0][0]
        for card, size in sizes.items():
            if size != usual:
                yield card, f"{size} {field.replace('_', ' ')}, where others have {usual}"


def _by_case(peers: Mapping[str, Result]) -> Iterator[tuple[str, str]]:
    runs: defaultdict[str, dict[str, Case]] = defaultdict(dict)
    for card, result in peers.items():
        for case in result.cases:
            if case.outcome is not Outcome.NOT_RUN:  # a cancelled job stops each card elsewhere
                runs[case.id][card] = case
    for case_id, cases in sorted(runs.items()):
        counts = Counter(case.outcome for case in cases.values())
        # In a tie, the card on which the case passed is the sound one.
        usual = max(counts, key=lambda outcome: (counts[outcome], outcome is Outcome.PASSED))
        for card, case in cases.items():
            if case.outcome is not usual:
                yield card, f"{case_id}: {case.outcome.value}, where others have {usual.value}"
        passed = {card: case for card, case in cases.items() if case.outcome is Outcome.PASSED}
        yield from ((card, f"{case_id}: {what}") for card, what in _by_figures(passed))


def _by_figures(cases: Mapping[str, Case]) -> Iterator[tuple[str, str]]:
    shares = {card: case.bound_used for card, case in cases.items() if case.bound_used is not None}
    times = {card: t for card, case in cases.items() if (t := case.figures.get("microseconds"))}
    for card, share in shares.items():
        if grown_margin(usual := median_low(shares.values()), share):
            yield card, f"{share:.0%} of its bound, where others use {usual:.0%}"
    for card, time in times.items():
        usual, noise = median_low(times.values()), cases[card].figures.get("noise_microseconds", 0)
        if kernel_time(cases[card].figures) and time - noise > usual * _LEAST_SLOWDOWN:
            yield card, f"{time:.1f} µs, where others take {usual:.1f}"
