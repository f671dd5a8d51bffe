"""Launch postures, on the model whose compute buffers grow with the whole window."""

import pytest

from infercts.memory import (
    HardwareBudget,
    catalog_by_id,
    footprint_bytes,
    launch_args,
    posture_profile,
)
from infercts.memory.planning.profile import priced
from infercts.memory.units import GIB, MIB
from suite.memory.models import total

pytestmark = pytest.mark.memory

FULL_WINDOW = 262144
SPARK = HardwareBudget(int(121.7 * GIB * 0.8), int(121.7 * GIB), 0, uma=True)
# b11370's log of the lean launch on a DGX Spark, as published by the hermes-agent project.
SPARK_LOG_MIB = {
    ("target", "model"): 61222.13 + 644.14,
    ("draft", "model"): 3291.18 + 644.14,
    ("target", "projector"): 865.5 + 248.1,
    ("target", "kv"): 3264 + 816,
    ("draft", "kv"): 512 + 128,
    ("target", "compute"): 5111.55 + 798.45,
    ("draft", "compute"): 5053.94 + 808.15,
}


@pytest.fixture(scope="module")
def entry():
    return catalog_by_id()["qwen3.8-flash-next"]


@pytest.fixture(scope="module")
def spark_plan(entry):
    return entry.launch_plan(entry.variants[0], SPARK)


def posture(entry, prefill, mtp=True):
    profile = entry.profile(entry.variants[0])
    return posture_profile(profile, mtp_capable=mtp, mtp_prefill=prefill)


def arguments(plan, uma):
    return launch_args(
        plan.profile, plan.decision, mtp_capable=True, uma=uma, mtp_prefill=plan.mtp_prefill
    )


def test_the_planning_rate_scales_with_microbatch_and_contexts(entry):
    assert posture(entry, prefill=False).window_compute_per_token == 46 * 512 * 2
    assert posture(entry, prefill=True).window_compute_per_token == 4 * 46 * 512 * 2
    assert posture(entry, prefill=False, mtp=False).window_compute_per_token == 46 * 512


@pytest.mark.parametrize("prefill", [False, True], ids=["lean", "prefill"])
def test_the_planning_rate_is_the_estimators_slope(entry, prefill):
    profile, half = posture(entry, prefill), FULL_WINDOW // 2
    smaller, larger = (total(priced(profile, window), "compute") for window in (half, FULL_WINDOW))
    assert profile.window_compute_per_token == pytest.approx((larger - smaller) / half, rel=0.05)


def test_a_spark_gets_the_full_window_at_the_lean_posture(spark_plan):
    decision, flags = spark_plan.decision, " ".join(arguments(spark_plan, uma=True))
    assert (decision.window, decision.spilled, spark_plan.mtp_prefill) == (
        FULL_WINDOW,
        False,
        False,
    )
    assert "-ub" not in flags.split()
    for wanted in ("-c 262144", "--fit off", "--lazy-mode on", "--spec-type draft-mtp"):
        assert wanted in flags
    assert "--cache-ram 0" in flags
    assert "--cache-ram" not in arguments(spark_plan, uma=False)


@pytest.mark.recorded
def test_the_sparks_price_covers_its_log(spark_plan, record_property):
    price = footprint_bytes(
        spark_plan.profile, FULL_WINDOW, overhead_bytes=spark_plan.overhead_bytes
    )
    record_property("price_over_log", ratio := price / MIB / sum(SPARK_LOG_MIB.values()))
    assert 1.0 <= ratio <= 1.1
    estimated = dict.fromkeys(SPARK_LOG_MIB, 0)
    for allocation in spark_plan.estimate.allocations:
        if (part := (allocation.context, allocation.kind)) in estimated:
            estimated[part] += allocation.resident / MIB
    assert estimated == pytest.approx(SPARK_LOG_MIB, abs=0.05)


def test_prefill_is_taken_from_the_byte_at_which_it_fits(entry):
    needed = priced(posture(entry, prefill=True), FULL_WINDOW)
    needed = needed.device_price + needed.host_price
    assert needed > SPARK.usable_vram_bytes
    for usable in (needed - 1, needed):
        plan = entry.launch_plan(entry.variants[0], HardwareBudget(usable, usable, 0, uma=True))
        assert (plan.decision.window, plan.mtp_prefill) == (FULL_WINDOW, usable == needed)
        assert ("-ub 2048" in " ".join(arguments(plan, uma=True))) == (usable == needed)


def test_an_h100_keeps_the_full_window_with_one_slot(entry):
    plan = entry.launch_plan(entry.variants[0], HardwareBudget(81079 * MIB, 81559 * MIB, 0))
    assert (plan.decision.window, plan.decision.spilled) == (FULL_WINDOW, False)
    assert "-np 1" in " ".join(arguments(plan, uma=False))


def test_experts_spill_only_into_ram_that_is_there(entry):
    def plan(ram, uma=False):
        return entry.launch_plan(entry.variants[0], HardwareBudget(48 * GIB, 48 * GIB, ram, uma))

    spilled = plan(64 * GIB)
    assert spilled.decision.spilled
    assert "--n-cpu-moe" in arguments(spilled, uma=False)
    for ram, uma in ((8 * GIB, False), (64 * GIB, True)):
        with pytest.raises(ValueError, match=r"needs [\d.]+ GiB more"):
            plan(ram, uma)
