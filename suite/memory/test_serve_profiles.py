"""Serve profiles for models that are known only by a few figures."""

import pytest

from infercts.memory import compute_serve_profiles

pytestmark = pytest.mark.memory

MOE = {
    "name": "moe",
    "parameter_count": "35B",
    "active_parameters": "3B",
    "is_moe": True,
    "num_hidden_layers": 48,
}
DENSE = {"name": "dense", "parameter_count": "8B", "is_moe": False, "num_hidden_layers": 36}
CARD_GIB = 15.9


def profiles(model, vram=CARD_GIB, **fixed):
    """By key. Whatever is asked, each must fit, and Speed must ask no more than Quality."""
    found = compute_serve_profiles({"backend": "rocm", "gpu_vram_gb": vram}, model, **fixed)
    by_key = {profile["key"]: profile for profile in found}
    for profile in found:
        assert 0 < profile["est_vram_gb"] <= vram
        assert profile["n_gpu_layers"] == 999
        assert profile["offloads"] == (profile["n_cpu_moe"] > 0)
        assert profile["cache_type"] in ("q4_0", "q8_0", "f16")
    if {"quality", "speed"} <= by_key.keys():
        assert by_key["speed"]["n_cpu_moe"] <= by_key["quality"]["n_cpu_moe"]
        assert by_key["speed"]["ctx"] <= by_key["quality"]["ctx"]
    return by_key


def test_a_large_moe_offloads_experts_for_quality():
    quality = profiles(MOE)["quality"]
    assert (quality["offloads"], quality["cache_type"]) == (True, "q8_0")


@pytest.mark.parametrize("vram", [8, 12, 16, 24])
def test_the_moe_gets_profiles_that_fit(vram):
    assert list(profiles(MOE, vram)) == ["quality", "balanced", "speed"]


def test_the_estimate_is_the_real_sum():
    small, large = (profiles(DENSE, vram)["balanced"] for vram in (12, 80))
    assert small == large
    weights = 8e9 * 4.89 / 8 / 2**30  # less the embeddings, which stay on the host
    cache = 36 * 32768 * 2 * 8 * 128 * 34 / 32 / 2**30
    runtime = 1230 / 1024  # ROCm's
    assert small["est_vram_gb"] == pytest.approx(weights + cache + runtime, abs=0.3)


def test_a_dense_model_never_offloads():
    assert not any(profile["offloads"] for profile in profiles(DENSE).values())
    assert profiles(DENSE, vram=4) == {}


def test_the_quant_follows_the_intent():
    quants = [profile["quant"] for profile in profiles(DENSE).values()]
    assert quants == ["Q6_K", "Q4_K_M", "Q4_K_M"]


def test_quality_takes_the_largest_context_that_fits():
    quality = profiles(DENSE)["quality"]
    larger = profiles(DENSE | {"context_length": quality["ctx"] + 4096}, vram=80)["quality"]
    assert larger["ctx"] == quality["ctx"] + 4096
    assert larger["est_vram_gb"] > CARD_GIB


def test_context_shrinks_to_8192_before_a_profile_is_given_up():
    fixed = {"serve_weights_gb": 5, "serve_quant": "Q4_K_M"}
    least = profiles(DENSE | {"context_length": 8192}, **fixed)["quality"]["est_vram_gb"]
    assert profiles(DENSE, least + 0.01, **fixed)["quality"]["ctx"] == 8192
    tighter = profiles(DENSE, least - 0.01, **fixed)
    assert {key: profile["ctx"] for key, profile in tighter.items()} == {"speed": 8192}


@pytest.mark.parametrize("trained", [2048, 20000])
def test_context_never_passes_the_trained_one(trained):
    found = profiles(DENSE | {"context_length": trained})
    assert len(found) == 3
    assert max(profile["ctx"] for profile in found.values()) == trained


@pytest.mark.parametrize("system", [{"gpu_vram_gb": 0}, {"gpu_vram_gb": None}, {}], ids=str)
def test_no_vram_gives_nothing(system):
    assert compute_serve_profiles({"backend": "rocm", **system}, DENSE) == []


def test_a_multimodal_model_leaves_room_for_its_encoder():
    multimodal = profiles(DENSE | {"is_multimodal": True})
    assert multimodal == profiles(DENSE, CARD_GIB - 1.1)
    assert multimodal["quality"]["ctx"] < profiles(DENSE)["quality"]["ctx"]


def test_a_chosen_file_keeps_its_quant():
    found = profiles(MOE, serve_weights_gb=20.6, serve_quant="Q4_K_M").values()
    assert [profile["quant"] for profile in found] == ["Q4_K_M"] * 3
    assert len({(profile["cache_type"], profile["ctx"]) for profile in found}) == 3


def test_assumed_geometry_is_named_and_given_geometry_is_used():
    usual, given = (profiles(DENSE | more)["balanced"] for more in ({}, {"num_key_value_heads": 2}))
    assert usual["assumed"]["num_key_value_heads"] == 8
    assert not {"num_key_value_heads", "num_hidden_layers"} & given["assumed"].keys()
    assert given["est_vram_gb"] < usual["est_vram_gb"] - 1


@pytest.mark.parametrize(
    ("field", "value"), [("parameter_count", "large"), ("num_hidden_layers", "many")]
)
def test_a_bad_figure_is_named(field, value):
    with pytest.raises(ValueError, match=f"{field} is '{value}'"):
        profiles(DENSE | {field: value})
