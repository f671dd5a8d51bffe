"""A bad file or argument ends with status 2, and a message that names it and the cause."""

import gzip
import os
import struct

import pytest

from infercts.errors import InputError
from infercts.memory.logs.fixtures import read_fixture
from infercts.memory.units import GIB, MIB
from suite.memory.command_line import infercts
from suite.memory.models import small_metadata, small_tensors, write_gguf, write_shards, write_small
from suite.memory.recordings import H100
from suite.naming import named

pytestmark = pytest.mark.selftest

FIXTURE = (H100 / "gemma-3-27b-00.yaml").read_bytes()
BUFFER_LINE = b"llama_kv_cache: CUDA0 KV buffer size = 1.00 MiB\n"


def gguf_start(version=3, tensors=0, keys=0):
    return struct.pack("<4sIQQ", b"GGUF", version, tensors, keys)


def refusal(*arguments):
    done = infercts(*arguments)
    assert (done.status, done.out) == (2, "")
    return done.err


def file_of(path, data, size=None):
    path.write_bytes(data)
    if size:
        os.truncate(path, size)
    return path


# The file's start, its whole size if that is more, and the cause.
GGUFS = {
    "empty": (b"", None, "it is empty"),
    "foreign": (b"PK\3\4 and so on", None, "not a GGUF"),
    "lfs-pointer": (b"version https://git-lfs.github.com/spec/v1\n", None, "Git LFS pointer"),
    "big-endian": (gguf_start(version=3 << 24), None, "big-endian"),
    "cut-header": (gguf_start(keys=1), None, "truncated"),
    "too-many-tensors": (gguf_start(tensors=2**40), None, "limit is 32768"),
    "long-header": (gguf_start(keys=1) + struct.pack("<Q", GIB), 2 * GIB, "limit of 48 MiB"),
    "no-model": (gguf_start(), 32, "no general.architecture"),
}
LOGS = {
    "empty": (b"", None, "it is empty"),
    "quiet": (b"srv  llama_server: model loaded\n", None, "rerun llama-server with -lv 4"),
    "gzipped": (gzip.compress(BUFFER_LINE), None, "gzipped"),
    "a-model": (gguf_start(), None, "a GGUF"),
    "binary": (bytes(range(256)) * 4, None, "binary"),
    "oversized": (BUFFER_LINE, 3 * GIB, "limit of 2 GiB"),
    "endless-load": (BUFFER_LINE * 2000, None, "over 1000"),
}
FIXTURES = {
    "prose": (b"no fixture at all", None, "key: value"),
    "cut": (FIXTURE[:-20], None, "line"),
    "later-format": (FIXTURE.replace(b"format: 1", b"format: 2"), None, "`format` is 2"),
    "misspelt-key": (FIXTURE.replace(b"n_ubatch", b"n_ubach"), None, "n_ubach"),
    "repeated-key": (FIXTURE + b"format: 1\n", None, "given twice"),
    "aliases": (b"format: 1\na: &a [x]\nb: [*a, *a]\n", None, "aliases"),
    "deep": (b"[" * 100 + b"]" * 100, None, "nested"),
    "oversized": (FIXTURE, 3 * MIB, "limit of 2 MiB"),
}


@named("case", GGUFS)
def test_a_bad_gguf(case, tmp_path):
    *contents, cause = case
    message = refusal("estimate", file_of(tmp_path / "bad.gguf", *contents))
    assert "bad.gguf" in message
    assert cause in message


@named("case", LOGS)
def test_a_bad_log(case, tmp_path):
    *contents, cause = case
    message = refusal("ingest", file_of(tmp_path / "bad.log", *contents))
    assert "bad.log" in message
    assert cause in message


@named("case", FIXTURES)
def test_a_bad_fixture(case, tmp_path):
    *contents, cause = case
    with pytest.raises(InputError, match=rf"bad\.yaml: .*{cause}"):
        read_fixture(file_of(tmp_path / "bad.yaml", *contents))


def test_an_unfinished_download(tmp_path):
    model = write_small(tmp_path / "small.gguf")
    os.truncate(model, model.stat().st_size // 2)
    assert "small.gguf: truncated" in refusal("plan", model, "--vram", 8)


def test_a_missing_shard(tmp_path):
    first, second, _ = write_shards(tmp_path, 3)
    second.unlink()
    assert f"{second}: shard 2 of 3 is missing" in refusal("estimate", first)


def test_a_header_without_its_geometry(tmp_path):
    metadata = {key: value for key, value in small_metadata().items() if key != "block_count"}
    model = write_gguf(tmp_path / "odd.gguf", "llama", metadata, small_tensors())
    assert "odd.gguf: it gives no llama.block_count" in refusal("estimate", model)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("estimate absent.gguf", "absent.gguf: No such file"),
        ("estimate gpt-oss-20", "did you mean 'gpt-oss-20b'"),
        ("estimate gpt-oss-20b -c 4096", "flags go after `--`"),
        ("estimate gpt-oss-20b -- -c many", "-c many: expected a whole number"),
        ("estimate gpt-oss-20b -- -c", "-c needs a value"),
        ("estimate gpt-oss-20b -- -ctk q8", "unknown cache type 'q8'"),
        ("estimate gpt-oss-20b -- -ot (=CPU", "bad pattern"),
        ("estimate gpt-oss-20b -- -md absent.gguf", "absent.gguf: No such file"),
        ("plan gpt-oss-20b --vram lots", "expected GiB"),
        ("plan gpt-oss-20b --card rtx9", "unknown card 'rtx9'"),
        ("explain absent.log", "absent.log: No such file"),
        ("record absent.gguf", "absent.gguf: no such file"),
    ],
)
def test_a_bad_argument(arguments, cause):
    assert cause in refusal(*arguments.split())
