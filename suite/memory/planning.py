"""Seeded planning problems, and the order in which plans are preferred."""

from infercts.memory.estimate import Files, estimate
from infercts.memory.flags import read_flags
from infercts.memory.planning.intents import plan_intents, postures_or_no_head
from infercts.memory.planning.profile import Profile, flags_of
from infercts.memory.planning.search import Room
from infercts.memory.units import GIB
from suite.memory.models import stored_model


def profile_of(name):
    model = stored_model(name)
    return Profile(files=Files(model), model_file=f"{name}.gguf", mtp=model.has_head)


def draw_room(draws, profile, unified=False):
    """Near the weights' size, where the choices are. A dense model needs room for all."""
    model = profile.files.model
    least = 0.4 if model.has_experts and not unified else 1
    size = model.header.weight_bytes * draws.uniform(least, least + 0.3)
    return Room(device=size + draws.uniform(2, 4) * GIB, unified=unified)


def plans_for(profile, room):
    """As `infercts plan` makes them."""
    return plan_intents([], profile, [], postures_or_no_head, room)


def priced_by_flags(plan, room):
    """As `infercts estimate` would, from the command's text."""
    launch, warnings = read_flags(flags_of(plan.profile, plan.decision.window, room.unified))
    assert warnings == []
    return estimate(plan.profile.files, launch)


def rank(plan):
    """Higher is better: the window, then less on the host, then the posture."""
    profile, spill = plan.profile, plan.decision.spill
    posture = profile.cache == "f16", profile.mtp, not profile.single_slot, profile.prefill
    return plan.decision.window, spill.gpu_layers, -spill.experts, *posture
