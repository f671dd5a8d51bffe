"""Target files, and telling which one a card is."""

from types import SimpleNamespace

import pytest

from infercts.errors import InputError
from infercts.targets import PORTABLE, all_targets, as_yaml, read_target, target_named
from infercts.targets.detect import describe_card, how_to_add

pytestmark = pytest.mark.selftest


def card(capability, gfx=None):
    properties = SimpleNamespace(
        name="Card: #1",
        major=capability[0],
        minor=capability[1],
        gcnArchName=gfx or "Card",  # CUDA builds have it too
        warp_size=64 if gfx else 32,
        multi_processor_count=64,
        shared_memory_per_block=65536 if gfx else 49152,
        shared_memory_per_block_optin=101376,
        total_memory=2**34,
    )
    return describe_card(properties, rocm=gfx is not None)


@pytest.mark.parametrize(
    ("capability", "gfx", "name", "fp8"),
    [
        ((12, 0), None, "sm120", "e4m3fn"),
        ((12, 1), None, "sm121", "e4m3fn"),
        ((9, 0), None, "sm90", "e4m3fn"),
        ((9, 5), "gfx950:sramecc+:xnack-", "cdna4", "e4m3fn"),
        ((9, 4), "gfx942:sramecc+:xnack-", "cdna3", "e4m3fnuz"),
        ((12, 0), "gfx1201", PORTABLE, "e4m3fn"),  # RDNA4 is not SM12.0
        ((9, 0), "gfx90a", PORTABLE, None),  # nor CDNA2 Hopper
        ((10, 0), None, PORTABLE, "e4m3fn"),
        ((8, 0), None, PORTABLE, None),
    ],
)
def test_detection(capability, gfx, name, fp8):
    found = card(capability, gfx).target
    assert (found.name, found.fp8) == (name, fp8)
    assert found.shared_memory_bytes == (65536 if gfx else 101376)


def test_advice_for_an_unknown_card_works_as_given(tmp_path, monkeypatch):
    advice, contents = how_to_add(card((8, 9))).split("\n\n")
    assert "sm89.yaml" in advice
    (tmp_path / "sm89.yaml").write_text(contents)
    monkeypatch.setenv("INFERCTS_TARGETS", str(tmp_path))
    assert card((8, 9)).target == target_named("sm89")


def test_own_file_cannot_redefine_a_target(tmp_path, monkeypatch):
    (tmp_path / "cdna4.yaml").write_text(as_yaml(target_named("sm90")))
    monkeypatch.setenv("INFERCTS_TARGETS", str(tmp_path))
    with pytest.raises(InputError, match="'cdna4' is taken"):
        all_targets()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "sm90.yaml"
    path.write_text(as_yaml(target_named("sm90")), encoding=encoding, newline="\r\n")
    assert read_target(path) == target_named("sm90")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format: 1", "format: 2", "`format` is 2"),
        ("warp_size: 32", "warp_size: 48", "warp_size"),
        ("warp_size: 32\n", "", "missing required field `warp_size`"),
        ("warp_size", "warpsize", "unknown field `warpsize`"),
        ("arch: sm_90", "arch: hopper", "arch"),
        ("arch: sm_90", "arch: sm_90\narch: sm_80", "`arch` is given twice"),
        ("arch: sm_90", "arch: [", "line"),
        ("arch: sm_90", "arch: &a [x, x]\nb: &b [*a, *a]", "aliases"),
        ("arch: sm_90", "arch: " + "[" * 100 + "]" * 100, "nested more than"),
        # Newer releases of libyaml refuse this themselves, in other words.
        ("arch: sm_90", "arch: " + "[" * 5000 + "]" * 5000, "(nested more than|nesting depth)"),
        ("232448", "227 KiB", "shared_memory_bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_file_names_itself_and_the_cause(tmp_path, old, new, cause):
    path = tmp_path / "mine.yaml"
    path.write_text(as_yaml(target_named("sm90")).replace(old, new))
    with pytest.raises(InputError, match=rf"mine\.yaml: .*{cause}"):
        read_target(path)
