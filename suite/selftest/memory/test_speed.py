"""The memory commands as whole processes: quick, small, and without torch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import infercts
from suite.memory.models import write_restored
from suite.memory.recordings import H100

pytestmark = pytest.mark.selftest

MOST_SECONDS, MOST_MEGABYTES = 0.5, 100
EIGHT_CARDS = "8,6,12,8,4,8,6,8"
# A small process starts the command, since a child's peak size begins at its parent's.
MEASURE = """
import json, resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("speed")


@pytest.fixture(scope="module")
def large_model(folder):
    return write_restored(folder / "large.gguf", "qwen3.8-flash-next", vocabulary=248320)


def measured(folder, *arguments):
    """CPU seconds, which other work on the machine disturbs less than the clock, and megabytes."""
    as_installed = {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "PYTHONPATH": str(Path(infercts.__file__).parents[1]),
    }
    command = [sys.executable, "-c", MEASURE, sys.executable, "-m", "infercts", *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | as_installed))


@pytest.mark.parametrize("command", [["estimate"], ["plan", "--vram=24"]], ids=lambda c: c[0])
def test_an_answer_comes_at_once(command, large_model, folder):
    runs = [measured(folder, *command, large_model) for _ in range(5)]
    assert min(seconds for seconds, _ in runs) < MOST_SECONDS
    assert max(megabytes for _, megabytes in runs) < MOST_MEGABYTES


@pytest.mark.parametrize(
    ("command", "cards", "most_seconds"),
    [("estimate", "24", MOST_SECONDS), ("estimate", EIGHT_CARDS, 2), ("plan", EIGHT_CARDS, 2)],
    ids=["fit-one", "fit-eight", "plan-eight"],
)
def test_an_answer_for_cards_comes_at_once(command, cards, most_seconds, large_model, folder):
    runs = (measured(folder, command, large_model, "--vram", cards) for _ in range(5))
    assert any(seconds < most_seconds and size < MOST_MEGABYTES for seconds, size in runs)


def test_a_log_is_streamed(folder):
    with (log := folder / "long.log").open("wb") as file:
        file.write((H100 / "gemma-3-27b-00.log").read_bytes())
        file.truncate(150 * 10**6)
    assert measured(folder, "ingest", log)[1] < MOST_MEGABYTES


def test_planning_imports_nothing_heavy(shell):
    done = shell("infercts", "plan", "gpt-oss-20b", "--vram=16", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("| ")[2].strip() for line in done.stdout.splitlines()}
    assert "infercts.memory" in imported
    assert not imported & {"torch", "triton", "numpy", "gguf", "pytest", "typer"}
