"""What holds for plans on several cards, and on memory that the host needs too."""

import pytest
from msgspec.structs import replace

from infercts.memory import HardwareBudget, catalog_by_id, compute_serve_profiles, launch_args
from infercts.memory.planning.cards import Card, numbered
from infercts.memory.planning.intents import nearest, postures_or_no_head
from infercts.memory.planning.search import Room
from infercts.memory.units import GIB, MIB
from suite.memory.planning import plans_for, priced_by_flags, profile_of, rank

pytestmark = pytest.mark.memory

DENSE, EXPERTS, HYBRID_WITH_HEAD = "llama-3.1-8b", "gpt-oss-20b", "qwen3.8-27b"
CHECKPOINT = 149.6 * MIB  # the hybrid's


def on_cards(name, cards):
    cards = numbered(cards)
    room = Room(device=sum(card.usable for card in cards), cards=tuple(cards) * (len(cards) > 1))
    return replace(profile_of(name), devices=(cards[0].device,), present=len(cards)), room, cards


@pytest.mark.parametrize("backends", [["CUDA0"], ["CUDA0", "ROCm0"]], ids=["cuda", "mixed"])
@pytest.mark.parametrize("name", [DENSE, EXPERTS, HYBRID_WITH_HEAD])
def test_every_card_fits_and_one_more_never_gives_a_worse_plan(name, backends, draws):
    weights = profile_of(name).files.model.header.weight_bytes
    given, before = [], {}
    for count in range(4):
        usable = 2 * GIB + weights * draws.uniform(0.3, 0.6)
        given.insert(draws.randint(0, count), Card("drawn", usable, draws.choice(backends)))
        profile, room, cards = on_cards(name, given)
        after = plans_for(profile, room)
        for plan in after.values():
            price, limits = priced_by_flags(plan, room), {c.device: c.usable for c in cards}
            assert price == plan.estimate
            assert all(price.price_on(device) <= limits[device] for device in price.runtime)
        assert all(rank(after[intent]) >= rank(plan) for intent, plan in before.items())
        before = after
    assert len(before["quality"].profile.split) > 1


def test_a_card_too_small_to_help_is_left_out():
    alone = plans_for(*on_cards(DENSE, [Card("large", 8 * GIB)])[:2])
    beside = plans_for(*on_cards(DENSE, [Card("tiny", GIB / 2), Card("large", 8 * GIB)])[:2])
    assert [rank(plan) for plan in beside.values()] == [rank(plan) for plan in alone.values()]
    assert {plan.profile.devices for plan in beside.values()} == {("CUDA1",)}


def test_the_shortfall_of_several_cards_is_what_each_lacks(draws):
    sizes = [draws.uniform(1.5, 2.5) * GIB for _ in range(2)]
    profile, room, _ = on_cards(DENSE, [Card("small", size) for size in sizes])
    short = nearest(postures_or_no_head(replace(profile, cache="q4_0"))[-1], room).device_short
    for more, fits in ((short - 2 * MIB, False), (short + 1, True)):
        larger = on_cards(DENSE, [Card("larger", size + more) for size in sizes])
        assert bool(plans_for(*larger[:2])) == fits


def test_on_one_pool_the_checkpoints_that_are_allowed_fit(draws):
    room = Room(device=draws.uniform(20, 30) * GIB, unified=True, checkpoints=2)
    for plan in plans_for(profile_of(HYBRID_WITH_HEAD), room).values():
        price = priced_by_flags(plan, room)
        count, spare = price.growth.per_slot, room.device - price.device_price - price.host_peak
        assert price.growth.prompt_cache == 0
        assert price.growth.checkpoint == pytest.approx(CHECKPOINT, rel=1e-3)
        assert spare >= 0
        assert count >= 2
        assert count == 32 or spare < price.growth.checkpoint * price.growth.slots


def test_known_ram_limits_what_the_host_adds_later(draws):
    profile, room = profile_of(HYBRID_WITH_HEAD), Room(device=24 * GIB)
    free = plans_for(profile, room)["balanced"]
    tight = replace(room, host=draws.uniform(4, 12) * GIB)
    price = priced_by_flags(plans_for(profile, tight)["balanced"], tight)
    assert free.estimate.host_peak > tight.host >= price.host_peak
    assert price.allocations == free.estimate.allocations
    assert price.growth.prompt_cache > 0 < price.growth.checkpoints


def test_the_python_interface_limits_a_pool_too():
    entry = catalog_by_id()[HYBRID_WITH_HEAD]
    plan = entry.launch_plan(entry.variants[0], HardwareBudget(36 * GIB, 36 * GIB, 0, uma=True))
    posture = {"mtp_capable": True, "uma": True, "mtp_prefill": plan.mtp_prefill}
    flags = launch_args(entry.profile(entry.variants[0]), plan.decision, **posture)
    count = int(flags[flags.index("--ctx-checkpoints") + 1])
    assert count == plan.estimate.growth.per_slot < 32
    assert plan.estimate.device_price + plan.estimate.host_peak <= 36 * GIB
    served = compute_serve_profiles({"backend": "metal", "gpu_vram_gb": 12}, {"parameter_count": 8})
    assert {profile["cache_ram_mib"] for profile in served} == {0}
