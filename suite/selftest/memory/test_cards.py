"""Cards as the memory commands are told of them, and as they detect them."""

import shlex

import pytest

from infercts.memory.planning import cards
from infercts.memory.units import GIB, MIB
from suite.memory.command_line import infercts, json_of

pytestmark = pytest.mark.selftest

DENSE, HYBRID = "gemma-3-27b", "qwen3.8-27b"


def add_amd(drm, name, pci_id, own_gib, borrowed_gib, has_vendor=False):
    (folder := drm / name / "device").mkdir(parents=True)
    figures = {"vram_total": own_gib, "vram_used": 0.25, "gtt_total": borrowed_gib, "gtt_used": 0}
    for figure, gib in figures.items():
        (folder / f"mem_info_{figure}").write_text(f"{int(gib * GIB)}\n")
    (folder / "device").write_text(f"{pci_id:#x}\n")
    if has_vendor:
        (folder / "mem_info_vram_vendor").write_text("samsung\n")


@pytest.mark.parametrize(
    "words", ["--card rtx5080,rtx5080", "--card rtx5080 --card rtx5080", "--card 2xRTX-5080"]
)
def test_no_card_is_dropped(words):
    planned = json_of("plan", DENSE, *words.split(), "--json")
    assert planned["cards"] == {"CUDA0": 15769.6, "CUDA1": 15769.6}
    assert all("-ts" in plan["args"] for plan in planned["profiles"])


def test_each_planned_command_fits_each_unlike_card_when_estimated():
    machine = "--card", "rtx3060,rx9070xt,rtx3060", "--vram", "6,12,9"
    for plan in json_of("plan", DENSE, *machine, "--json")["profiles"]:
        found = json_of("estimate", *machine, "--json", "--", *shlex.split(plan["command"]))
        assert (found["device_mib"], found["fits"]) == (plan["device_mib"], True)
        assert min(found["spare_mib"].values()) == plan["spare_mib"]


def test_where_several_cards_are_too_small_the_advice_works():
    refused = infercts("plan", DENSE, "--vram", "4,6")
    options = [line.split()[-2:] for line in refused.out.splitlines() if ": --" in line]
    assert (refused.status, [option for option, _ in options]) == (1, ["--vram", "--ram"])
    assert infercts("plan", DENSE, *options[0]).status == 0
    assert infercts("plan", DENSE, "--vram", "4,6", *options[1]).status == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--card h100,h100 --vram 1,2,3", "2 cards, and --vram has 3"),
        ("--card 17xh100", "takes 16"),
        ("--card dgx-spark,h100", "alone"),
    ],
)
def test_cards_that_cannot_be_planned_for(words, cause):
    done = infercts("plan", DENSE, *words.split())
    assert (done.status, cause in done.err) == (2, True)


def test_estimate_says_what_fit_chooses_on_a_card():
    found = json_of("estimate", "gpt-oss-20b", "--vram", "8192MiB", "--json")
    chosen, on_card = found["fit"], [b["mib"] for b in found["buffers"] if b["buffer"] == "CUDA0"]
    assert (chosen["ctx"], chosen["n_gpu_layers"], chosen["expert_blocks_on_host"][-1]) == (
        4096,
        25,
        23,
    )
    assert 0 <= 8192 - 527 - 1024 - sum(on_card) < 140  # less than one more tensor of experts
    assert (
        "--fit will choose: a context of 4,096"
        in infercts("estimate", "gpt-oss-20b", "--vram", 8).out
    )
    assert json_of("estimate", "gpt-oss-20b", "--json")["fit"] is None


@pytest.mark.parametrize(
    ("more", "verdict"), [(1, "Fits"), (-1, "May not fit"), (-999, "Does not")]
)
def test_a_shortfall_within_the_margin_is_not_called_certain(more, verdict):
    flags = "--", "-c", 4096, "--fit", "off"
    size = json_of("estimate", DENSE, "--json", *flags)["device_mib"]["CUDA0"] + more
    assert f"\n{verdict} " in infercts("estimate", DENSE, "--vram", f"{size}MiB", *flags).out


def test_without_ts_layers_follow_the_free_memory():
    flags = "--json", "--", "-c", 4096, "-dev", "Vulkan0,Vulkan1"
    told = json_of("estimate", DENSE, *flags, "-ts", "3,1")
    assert json_of("estimate", DENSE, "--vram", "48,16", *flags)["buffers"] == told["buffers"]


def test_estimate_warns_of_a_pool_that_a_long_chat_overruns():
    arguments = "estimate", HYBRID, "--vram", 22, "--unified", "--", "-c", 32768, "-np", 1
    assert "long use can overrun it" in infercts(*arguments).out
    found = json_of("estimate", "--json", *arguments[1:])
    assert (found["loads"], found["fits"]) == (True, False)
    assert found["pool_peak_mib"] - found["pool_mib"] == pytest.approx(8192 + 4788, abs=0.02)


@pytest.mark.parametrize("card", ["--vram 22 --unified", "--card apple-36gb", "--card strix-halo"])
def test_a_plan_for_one_pool_holds_in_long_use(card):
    for plan in json_of("plan", HYBRID, *card.split(), "--json")["profiles"]:
        found = json_of("estimate", *card.split(), "--json", "--", *shlex.split(plan["command"]))
        assert (found["fits"], found["prompt_cache_mib"]) == (True, 0)
        assert found["checkpoints_mib"] == plan["checkpoints_mib"] > 0


def test_every_visible_nvidia_card_is_detected(tmp_path, monkeypatch):
    answer = "Old, 9000, GPU-aa\nBusy, 100, GPU-bb\nNew, 16000, GPU-cc"
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-c,0")
    planned = json_of("plan", DENSE, "--ram", 64, "--json")
    assert planned["cards"] == {"CUDA0": 16000, "CUDA1": 9000}
    assert planned["profiles"][0]["command"].startswith("CUDA_DEVICE_ORDER=PCI_BUS_ID llama-server")


@pytest.mark.parametrize(
    ("card", "ram_gib", "usable_gib", "unified"),
    [
        ((0x1586, 0.5, 105), 125, 100.25, True),
        ((0x1586, 96, 15), 30, 110.75, True),
        ((0xFFFF, 0.5, 16), 32, 16.25, True),
        ((0x744C, 24, 32, True), 64, 23.75, False),
        ((0x75A0, 288, 1500), 3000, 287.75, False),
    ],
    ids=["strix-halo", "large-carve-out", "newer-apu", "radeon", "instinct"],
)
def test_an_integrated_amd_gpu_is_one_pool(
    card, ram_gib, usable_gib, unified, tmp_path, monkeypatch
):
    monkeypatch.setattr(cards, "_meminfo", lambda key: ram_gib * GIB)
    add_amd(tmp_path, "card1", *card)
    (found,) = cards._amd_cards(tmp_path)
    assert (found.usable, found.unified) == (usable_gib * GIB, unified)


def test_discrete_amd_cards_come_before_built_in_graphics(tmp_path, monkeypatch):
    add_amd(tmp_path, "card0", 0x164E, 0.5, 64)
    add_amd(tmp_path, "card1", 0x744C, 24, 64, has_vendor=True)
    add_amd(tmp_path, "card2", 0x7550, 16, 64, has_vendor=True)
    assert [card.usable / MIB for card in cards._amd_cards(tmp_path)] == [24320, 16128]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert [card.usable / MIB for card in cards._amd_cards(tmp_path)] == [16128]
