"""What holds for every plan, on seeded cards for one model of each kind."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from infercts.memory import HardwareBudget, catalog_by_id, footprint_bytes, launch_args
from infercts.memory.estimate import estimate
from infercts.memory.flags import read_flags
from infercts.memory.planning.intents import nearest, postures_or_no_head
from infercts.memory.planning.profile import Spill, priced
from infercts.memory.planning.search import Room
from infercts.memory.units import GIB, MIB
from suite.memory.planning import draw_room, plans_for, priced_by_flags, profile_of, rank

pytestmark = pytest.mark.memory

DENSE, WINDOWED, EXPERTS = "llama-3.1-8b", "gemma-3-4b", "gpt-oss-20b"
LATENT, HYBRID_WITH_HEAD = "glm-4.7-flash", "qwen3.6-35b-a3b"
each_model = pytest.mark.parametrize("name", [DENSE, WINDOWED, EXPERTS, LATENT, HYBRID_WITH_HEAD])


@each_model
def test_a_plan_fits_and_more_memory_never_gives_a_worse_one(name, draws):
    profile = profile_of(name)
    room = draw_room(draws, profile)
    larger = replace(room, device=room.device + draws.choice([0.1, 1, 4]) * GIB)
    before, after = plans_for(profile, room), plans_for(profile, larger)
    assert list(before) == list(after) == ["quality", "balanced", "speed"]
    for intent, plan in before.items():
        assert priced_by_flags(plan, room) == plan.estimate, intent
        assert plan.estimate.device_price <= room.device, intent
        assert after[intent].estimate.device_price <= larger.device, intent
        assert rank(after[intent]) >= rank(plan), intent


@pytest.mark.parametrize("name", [DENSE, EXPERTS])
def test_no_better_neighbour_of_a_plan_fits(name, draws):
    profile = profile_of(name)
    room = draw_room(draws, profile)
    trained = profile.files.model.shape.trained_context
    plans = plans_for(profile, room)
    for intent, most in {"quality": trained, "balanced": 32768, "speed": 16384}.items():
        chosen, window = plans[intent].profile, plans[intent].decision.window
        assert window <= most
        better = [(chosen, window + 4096)] * (window < most)
        if experts := chosen.spill.experts:
            better.append((replace(chosen, spill=Spill(experts - 1)), window))
        elif chosen.single_slot:
            better.append((replace(chosen, single_slot=False), window))
        elif not chosen.prefill:
            better.append((replace(chosen, prefill=True), window))
        for neighbour in better:
            assert priced(*neighbour).device_price > room.device, intent


def test_unified_memory_is_one_pool(draws):
    profile = profile_of(EXPERTS)
    room = draw_room(draws, profile, unified=True)
    plan = plans_for(profile, room)["quality"]
    needed = plan.estimate.device_price + plan.estimate.host_price
    assert needed <= room.device
    assert not plan.decision.spilled
    assert rank(plans_for(profile, replace(room, device=needed - 1))["quality"]) < rank(plan)


def test_a_plan_keeps_within_the_hosts_ram(draws):
    profile = profile_of(EXPERTS)
    room = Room(device=draws.uniform(6, 7) * GIB)
    free = plans_for(profile, room)["quality"]
    limit = free.estimate.host_price - MIB
    limited = plans_for(profile, replace(room, host=limit))["quality"]
    assert limited.estimate.host_price <= limit
    assert limited.decision.window < free.decision.window


def test_layers_go_to_the_host_as_a_last_resort(draws):
    profile = profile_of(DENSE)
    room = Room(device=draws.uniform(2.5, 4) * GIB, host=16 * GIB, spills_layers=True)
    plan = plans_for(profile, room)["quality"]
    one_more = replace(plan.profile, spill=Spill(gpu_layers=plan.decision.spill.gpu_layers + 1))
    assert plan.decision.window == 8192
    assert plan.estimate.device_price <= room.device < priced(one_more, 8192).device_price


@pytest.mark.parametrize("name", [DENSE, EXPERTS])
def test_the_shortfall_is_exactly_what_is_missing(name, draws):
    profile, room = profile_of(name), Room(device=draws.randrange(GIB // 2, GIB))
    short = nearest(postures_or_no_head(replace(profile, cache="q4_0"))[-1], room).device_short
    assert plans_for(profile, replace(room, device=room.device + short - 1)) == {}
    assert plans_for(profile, replace(room, device=room.device + short))


@each_model
def test_more_context_never_costs_less(name, draws):
    profile = replace(
        profile_of(name),
        cache=draws.choice(["f16", "q8_0", "q4_0"]),
        prefill=draws.choice([False, True]),
        single_slot=draws.choice([False, True]),
        spill=Spill(draws.choice([0, 7])),
    )
    starts = (draws.randrange(2**power, 2 ** (power + 1)) for power in (12, 14, 16))
    windows = sorted(start + step for start in starts for step in (0, 256))
    prices = [footprint_bytes(profile, window) for window in windows]
    assert all(smaller <= larger for smaller, larger in pairwise(prices)), (windows, prices)
    assert prices[0] < prices[-1]


@pytest.mark.parametrize("name", catalog_by_id())
def test_a_catalog_plans_flags_give_its_price(name, draws):
    entry = catalog_by_id()[name]
    variant = draws.choice(entry.variants)
    usable = int(variant.model.header.weight_bytes * draws.uniform(0.9, 1.3))
    plan = entry.launch_plan(variant, HardwareBudget(usable, usable + GIB, 64 * GIB))
    posture = {"mtp_capable": True, "uma": False, "mtp_prefill": plan.mtp_prefill}
    launch, warnings = read_flags(launch_args(plan.profile, plan.decision, **posture))
    price = footprint_bytes(plan.profile, plan.decision.window, overhead_bytes=plan.overhead_bytes)
    assert warnings == []
    assert estimate(plan.profile.files, launch).device_price == price <= usable
