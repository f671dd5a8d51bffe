"""The estimator against real allocator logs: each fixture alone, then the H100 set as a whole."""

import statistics

import pytest

from infercts.errors import InputError
from infercts.memory.logs.shortfall import logged_capacity
from infercts.memory.units import MIB
from suite.memory.recordings import CARD, H100, h100_set, replayed

pytestmark = [pytest.mark.memory, pytest.mark.recorded]

EXACT_MIB = 0.05
WORST_SHARE, WORST_MIB = 0.05, 100  # of a device's total: either will do
HOST_COMPUTE_MIB = 1
LEAST_RUNTIME_MIB = 600
H100_USABLE_MIB = 81079


def test_fixture(recording, record_property):
    try:
        replays = replayed(recording)
    except InputError as problem:
        if "-lv 4" in str(problem):
            pytest.skip(str(problem))
        message = f"{recording}: {str(problem).removeprefix(f'{recording}: ')}"
        raise pytest.fail.Exception(message, pytrace=False) from None
    if not any(replay.rows or replay.refusal for replay in replays):
        pytest.skip(f"nothing in it can be priced: {replays[0].obstacle}")
    if totals := [replay.device_totals() for replay in replays if replay.rows]:
        record_property("logged_mib", round(sum(logged for logged, _ in totals), 2))
        record_property("estimated_mib", round(sum(estimated for _, estimated in totals), 2))
    problems = [
        f"load {number}: {problem}"
        for number, replay in enumerate(replays, 1)
        for problem in (*wrong_buffers(replay, recording.parent == H100), *wrong_verdicts(replay))
    ]
    if problems:
        pytest.fail("\n".join([str(recording), *problems]), pytrace=False)


def wrong_buffers(replay, holds_compute):
    """The project's own launches are held to what is reached, so that any slip shows."""
    for row in replay.rows:
        if row.kind == "compute" and not holds_compute:
            continue
        bound = HOST_COMPUTE_MIB if row.kind == "compute" and row.buffer != CARD else EXACT_MIB
        if abs(row.estimated - row.logged) > bound:
            yield (
                f"the {row.context} context's {row.kind} buffers on {row.buffer}: "
                f"{row.logged:.2f} MiB logged, {row.estimated:.2f} estimated"
            )
    logged, estimated = replay.device_totals()
    if replay.whole and abs(estimated - logged) > max(WORST_SHARE * logged, WORST_MIB):
        yield f"in all on {CARD}: {logged:.2f} MiB logged, {estimated:.2f} estimated"


def wrong_verdicts(replay):
    load = replay.load
    if replay.refusal and load.outcome != "error":
        yield f"llama-server took this launch, and the estimator says: {replay.refusal}"
    if not replay.whole:
        return
    price = replay.whole.price_on(CARD) / MIB
    if "cache" in (load.error or ""):
        yield f"the estimator priced a launch that llama-server refused: {load.error}"
    if load.outcome == "loaded" and price < real_use(replay):
        yield f"it took at least {real_use(replay):.0f} MiB, and is priced at {price:.0f}"
    is_refused = load.failed and load.failed.buffer == CARD
    if is_refused and (room := logged_capacity(load, CARD)) and price <= room / MIB:
        yield f"it ran out of {room / MIB:.0f} MiB, and is priced at {price:.0f}"


def real_use(replay):
    measured = replay.load.runtime.after_prompt_mib if replay.load.runtime else 0
    return max(replay.device_totals()[0] + LEAST_RUNTIME_MIB, measured)


def test_every_h100_launch_is_priced_in_full():
    """Or its case above would fall back on the few checks that printed shapes allow."""
    replays = h100_set("loaded") | h100_set("oom")
    assert len(replays) >= 253
    assert [name for name, replay in replays.items() if not replay.whole] == []
    assert all(replay.refusal for replay in h100_set("error").values())


def test_device_totals_of_the_h100_set(record_property):
    totals = [replay.device_totals() for replay in h100_set("loaded").values()]
    errors = [100 * abs(estimated - logged) / logged for logged, estimated in totals]
    median, ninetieth = statistics.median(errors), statistics.quantiles(errors, n=10)[-1]
    record_property("median_percent", median)
    record_property("ninetieth_percent", ninetieth)
    record_property("worst_percent", max(errors))
    assert median <= 0.1
    assert ninetieth <= 1


def test_the_h100_set_is_priced_with_little_to_spare(record_property):
    replays = h100_set("loaded").values()
    spare = [replay.whole.price_on(CARD) / MIB - real_use(replay) for replay in replays]
    record_property("least_spare_mib", round(min(spare)))
    record_property("median_spare_mib", round(statistics.median(spare)))
    assert statistics.median(spare) <= 400


@pytest.mark.parametrize(("outcome", "fits"), [("loaded", True), ("oom", False)])
def test_the_price_says_which_launches_fit_an_h100(outcome, fits):
    prices = {name: replay.whole.price_on(CARD) / MIB for name, replay in h100_set(outcome).items()}
    assert prices
    assert {name: mib for name, mib in prices.items() if (mib <= H100_USABLE_MIB) != fits} == {}
