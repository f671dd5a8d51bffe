"""`infercts record` around a script that stands in for llama-server, to reach its rare paths."""

import os
import shlex
from pathlib import Path

import pytest

from infercts.memory.logs.fixtures import read_fixture
from suite.memory.command_line import infercts
from suite.memory.models import write_restored
from suite.memory.recordings import H100, replayed

pytestmark = pytest.mark.selftest


@pytest.fixture
def record(tmp_path):
    """The server prints a recorded log, less the command at its top, and then does `ending`."""
    model = write_restored(tmp_path / "gemma-3-27b.gguf", "gemma-3-27b")

    def run(log, ending, *options):
        (server := tmp_path / "server").write_text(
            f"#!/bin/sh\ncd {shlex.quote(str(tmp_path))}\n"
            'echo $$ > pid; echo "$@ $LLAMA_ARG_CTX_SIZE" > arguments\n'
            f"tail -n +2 {shlex.quote(str(log))}\n{ending}\n"
        )
        server.chmod(0o755)
        return infercts("record", model, "--server", server, "--out", tmp_path / "a.yaml", *options)

    return run


def assert_stopped(folder):
    with pytest.raises(ProcessLookupError):
        os.kill(int((folder / "pid").read_text()), 0)


def test_a_load_is_kept_as_a_case_and_the_server_is_stopped(record, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "777")
    flags = "-c", "32k", "--host", "0.0.0.0", "--api-key", "secret"
    done = record(H100 / "gemma-3-27b-00.log", "exec sleep 60", "--", *flags)
    assert done.status == 0
    assert "target compute CUDA0 191.52 191.52 +0.00" in " ".join(done.out.split())
    assert_stopped(tmp_path)
    given = (tmp_path / "arguments").read_text().split()
    assert given[given.index("--host") + 1] == "127.0.0.1"
    assert not {"0.0.0.0", "32k", "777"} & set(given)
    (replay,) = replayed(tmp_path / "a.yaml")
    assert replay.whole
    assert replay.load.args == ["-c", "32768", "--fit", "off"]
    assert "secret" not in (tmp_path / "a.log").read_text()
    assert "exists" in record(H100 / "gemma-3-27b-00.log", "").err


def test_a_launch_that_runs_out_of_memory_is_kept_too(record, tmp_path):
    done = record(H100 / "qwen3-32b-03.log", "exit 1")
    assert done.status == 1
    assert "infercts explain" in done.out
    assert read_fixture(tmp_path / "a.yaml").loads[0].outcome == "oom"


def test_a_server_that_hangs_is_stopped(record, tmp_path):
    done = record(os.devnull, "echo waiting; exec sleep 60", "--timeout", 1)
    assert done.status == 1
    assert "still loading after 1 s" in done.out
    assert (tmp_path / "a.log").read_text().endswith("waiting\n")
    assert_stopped(tmp_path)


def test_the_log_that_is_kept_names_no_folder_and_no_address(record, tmp_path):
    ending = "echo \"srv load_model: local path '$PWD/a.gguf' on http://127.0.0.1:1\"; exit 1"
    record(H100 / "qwen3-32b-03.log", ending)
    assert (tmp_path / "a.log").read_text().endswith("local path 'a.gguf' on ADDRESS\n")


@pytest.fixture
def room_for(monkeypatch):
    """After so many files, the disk is full: a new one can be made, and takes no bytes."""

    def fill(count):
        opened, left = Path.open, iter(range(count))

        def limited(path, mode="r", *options, **named):
            file = opened(path, mode, *options, **named)
            if "x" not in mode or next(left, None) is not None:
                return file
            file.close()
            return opened(Path("/dev/full"), "wb")

        monkeypatch.setattr(Path, "open", limited)

    return fill


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("files", range(4))
def test_a_full_disk_is_named_and_leaves_no_file(files, room_for, record, tmp_path):
    room_for(files)
    recorded = record(H100 / "qwen3-32b-03.log", "exit 1")
    ingested = infercts("ingest", H100 / "qwen3-32b-03.log", "--out", tmp_path / "b.yaml")
    for done in (recorded, ingested):
        assert done.status == 2
        assert "No space left on device" in done.err
    assert not [path for path in tmp_path.iterdir() if path.suffix in (".log", ".yaml", ".xz")]
