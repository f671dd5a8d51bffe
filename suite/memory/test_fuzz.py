"""Damaged files: a reader gives a result or an error that names the file, and never crashes."""

from contextlib import contextmanager

import hypothesis
import msgspec
import pytest
from hypothesis import strategies

from infercts.errors import InputError
from infercts.memory.gguf_reader import read_gguf
from infercts.memory.header import Header
from infercts.memory.logs.fixtures import as_yaml, read_fixture
from infercts.memory.logs.reader import read_log
from infercts.memory.model import Model
from suite.memory.models import price, stored_model, write_small
from suite.memory.recordings import H100
from suite.memory.spellings import SPELLINGS

# Hypothesis's inputs change with its version, so these cannot be the same everywhere.
pytestmark = [pytest.mark.memory, pytest.mark.advisory]

LINES = [line for log in sorted(H100.glob("*.log")) for line in log.read_text().splitlines()]
TELLING = [n for n, line in enumerate(LINES) if any(w in line for w in ("MiB", " E ", "load"))]
NUMBERS = strategies.sampled_from([0, 1, 2, 3, 9, 255, 2**16, 2**31 - 1, 2**32 - 1, 2**63])


@pytest.fixture
def fuzz(pytestconfig):
    def run(strategy, check):
        examples = hypothesis.settings(max_examples=12 * hypothesis.settings().max_examples)
        hypothesis.seed(pytestconfig.option.seed)(examples(hypothesis.given(strategy)(check)))()

    return run


@contextmanager
def errors_name(name):
    try:
        yield
    except InputError as problem:
        assert name in str(problem)  # noqa: PT017


def damaged(data, within):
    """`data` with a few of its first bytes overwritten, by noise or by an awkward number."""
    patch = strategies.binary(min_size=1, max_size=4) | NUMBERS.map(
        lambda n: n.to_bytes(8, "little")
    )

    def apply(patches):
        changed = bytearray(data)
        for at, new in patches:
            changed[at : at + len(new)] = new
        return bytes(changed)

    places = strategies.tuples(strategies.integers(0, within), patch)
    return strategies.lists(places, min_size=1, max_size=3).map(apply)


def test_a_damaged_gguf(fuzz, tmp_path):
    path = write_small(tmp_path / "fuzzed.gguf", experts=4, vocabulary=300)
    whole = path.read_bytes()
    header = whole[: len(whole) - read_gguf(path).weight_bytes]

    def check(data):
        with path.open("r+b") as file:
            file.write(data[: len(header)])
        with errors_name(path.name):
            assert price(Model(read_gguf(path)), "-c 512").device_price > 0

    fuzz(damaged(header, 600) | damaged(header, len(header)), check)


def test_a_truncated_gguf(fuzz, tmp_path):
    path = write_small(tmp_path / "cut.gguf", vocabulary=300)
    whole = path.read_bytes()

    def check(size):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"cut\.gguf: truncated"):
            read_gguf(path)

    fuzz(strategies.integers(4, 12000) | strategies.just(len(whole) - 1), check)


@pytest.mark.parametrize("name", ["gpt-oss-20b", "granite-4.0-h-tiny", "qwen3.8-flash-next"])
def test_a_header_with_one_odd_key_or_a_tensor_missing(fuzz, name):
    header = stored_model(name).header
    values = NUMBERS | strategies.sampled_from([-1, 0.5, "text", [], [0, 3]])

    def check(change):
        key, value, missing = change
        weights = [weight for weight in header.weights if weight.name != missing]
        odd = {"metadata": header.metadata | {key: value}, "weights": weights}
        with errors_name(header.file):
            model = Model(Header(file=header.file, architecture=header.architecture, **odd))
            assert price(model, "-c 512").device_price > 0

    names = strategies.sampled_from([None, *(weight.name for weight in header.weights[:120])])
    fuzz(strategies.tuples(strategies.sampled_from(sorted(header.metadata)), values, names), check)


def test_a_shuffled_log(fuzz, tmp_path):
    """Whatever is read can be stored, and reads the same in any spelling."""
    log, fixture = tmp_path / "fuzzed.log", tmp_path / "fuzzed.yaml"

    def check(drawn):
        lines, spelling = drawn
        text = "".join(f"{line}\n" for line in lines)
        log.write_text(text)
        try:
            read = read_log(log)
        except InputError as problem:
            assert "-lv 4" in str(problem)  # noqa: PT017
            return
        fixture.write_text(as_yaml(read))
        assert read_fixture(fixture) == read
        log.write_bytes(SPELLINGS[spelling](text))
        assert read_log(log).loads == read.loads

    numbers = strategies.sampled_from(TELLING) | strategies.integers(0, len(LINES) - 1)
    lines = strategies.lists(numbers.map(LINES.__getitem__), min_size=10, max_size=60)
    fuzz(strategies.tuples(lines, strategies.sampled_from(sorted(SPELLINGS))), check)


@pytest.mark.parametrize("suffix", [".log", ".yaml"])
def test_a_damaged_log_or_fixture(fuzz, tmp_path, suffix):
    original = H100 / f"qwen3.8-flash-next-01{suffix}"
    path = tmp_path / original.name

    def check(data):
        path.write_bytes(data)
        with errors_name(path.name):
            assert msgspec.json.encode(read_fixture(path).loads[0].buffers)

    fuzz(damaged(original.read_bytes(), original.stat().st_size) | strategies.binary(), check)
