"""The reader against whole logs that are kept outside the project, each listed in an index.

INFERCTS_INDEXED_LOGS names the folder that holds `h100/index.yaml` and `public/index.yaml`.
"""

import os
from pathlib import Path

import msgspec
import pytest
import yaml

from infercts.errors import InputError
from infercts.memory.logs.fixtures import read_fixture
from infercts.memory.logs.reader import read_log
from suite.memory.recordings import RECORDINGS
from suite.memory.spellings import SPELLINGS

FOLDER = os.environ.get("INFERCTS_INDEXED_LOGS")
pytestmark = [
    pytest.mark.selftest,
    pytest.mark.skipif(not FOLDER, reason="INFERCTS_INDEXED_LOGS is not set"),
]


def indexed(name):
    """Each log's path and entry."""
    text = Path(FOLDER, name, "index.yaml").read_bytes()
    index = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    entries = index["logs"] if isinstance(index, dict) else index
    assert entries
    return [(Path(FOLDER, name, entry["file"]), entry) for entry in entries]


def test_the_h100_logs():
    for log, entry in indexed("h100"):
        (load,) = msgspec.to_builtins(read_log(log).loads)
        for field in ("outcome", "buffers", "failed"):
            assert load.get(field) == entry.get(field), log
        assert f"b{load['build']}" == entry["build"], log
        assert load["args"] == [Path(word).name for word in entry["args"][2:]], log


def test_the_public_logs():
    for log, entry in indexed("public"):
        if not entry["loads"]:
            with pytest.raises(InputError, match="-lv 4"):
                read_log(log)
            continue
        loads = read_log(log).loads
        assert list(public_buffers(loads)) == entry["expect"], log
        last = loads[-1]
        for field in ("outcome", "build", "devices"):
            assert getattr(last, field) == entry[field], log
        assert last.program == entry["program"].removesuffix(" fork"), log
        assert last.oom_after_load == entry.get("oom_after_load", False), log
        assert [b.mib for b in last.other] == [b["mib"] for b in entry.get("other", [])], log
        for load, listed in zip(loads, entry["loads"], strict=True):
            model = load.model.architecture, load.model.name, load.model.quant
            assert model == (listed["architecture"], listed["model"], listed["quant"]), log
            for context, settings in zip(load.contexts, listed["contexts"], strict=True):
                assert {name: getattr(context, name) for name in settings} == worded(settings), log


def public_buffers(loads):
    """As that index lists them: contexts by number, and none for weights or a projector."""
    for number, load in enumerate(loads, 1):
        contexts = [context.context for context in load.contexts]
        for buffer in load.buffers:
            is_shared = buffer.kind in ("model", "projector")
            context = None if is_shared else contexts.index(buffer.context) + 1
            yield msgspec.to_builtins(buffer) | {"load": number, "context": context}


def worded(settings):
    """Early builds print flash attention as 0 or 1."""
    state = settings.get("flash_attn")
    return settings | ({"flash_attn": ("disabled", "enabled")[state]} if state in (0, 1) else {})


@pytest.mark.parametrize("name", ["h100", "public"])
def test_each_fixture_has_its_logs_figures(name):
    for log, entry in indexed(name):
        if entry.get("program") == "ik_llama.cpp" or entry.get("loads") == []:
            continue  # nothing in these can be priced, so they have no fixture
        fixture = read_fixture(RECORDINGS / name / f"{log.stem}.yaml")
        for kept, read in zip(fixture.loads, read_log(log).loads, strict=True):
            for field in ("outcome", "buffers", "failed", "contexts"):
                assert getattr(kept, field) == getattr(read, field), log
            assert kept.model.shape == read.model.shape, log


@pytest.mark.parametrize("spelling", ["journald", "docker-json", "utf-16"])
def test_the_public_logs_respelt(spelling, tmp_path):
    for log, entry in indexed("public"):
        if entry["loads"]:
            encoding = "utf-16" if "utf-16" in entry.get("forms", ()) else "utf-8"
            (respelt := tmp_path / log.name).write_bytes(
                SPELLINGS[spelling](log.read_text(encoding, "replace"))
            )
            assert read_log(respelt).loads == read_log(log).loads, log
