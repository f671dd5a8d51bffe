"""A saved failure's script fails with the faulty backend, and passes with a right one."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from infercts import protocol
from infercts.backends import load_backend, plain
from infercts.harness.cases.reproducers import program, saving
from infercts.harness.cases.reproducers.saving import SCRIPT, TENSORS, Reproducers
from infercts.harness.cases.rig import CaseFailure
from suite.attention.operations import ATTENTION
from suite.common.operation import check
from suite.families import OPERATIONS
from suite.naming import named
from suite.sconv.generation import GENERATION, Generation
from suite.selftest.backends import faulty
from suite.selftest.cases.test_detection_power import CAUGHT_BY

pytestmark = pytest.mark.selftest

FAULTY, RIGHT = "suite.selftest.backends.faulty", "suite.selftest.backends.right:Right"


@pytest.fixture
def failing(rig_with, tmp_path):
    def run(backend, case, **options):
        with pytest.raises(CaseFailure) as raised:
            case(rig_with(backend, reproducers=Reproducers(tmp_path / "saved", **options)))
        return str(raised.value).rpartition("\n")[2]

    return run


def replay(said, backend):
    assert said.startswith("Reproducer: "), said
    script = Path(said.removeprefix("Reproducer: "))
    runpy.run_path(script)["run"](backend, load_file(script.with_name(TENSORS)))


def typical(operation):
    return lambda rig: check(rig, operation, operation.typical)


@pytest.mark.parametrize(
    "fault",
    [
        "ReadsWholePages",
        "WrapsOffsets",
        "WritesPastEachHead",
        "ScribblesOnQ",
        "TrustsItsScratch",
        "OverrunsItsScratch",
        "RemembersLengths",
        "StoresPaddingRows",
        "LeavesPadding",
    ],
)
def test_script_has_the_strides_plans_and_steps_that_the_fault_needs(failing, fault):
    said = failing(f"{FAULTY}:{fault}", CAUGHT_BY[fault][0])
    with pytest.raises(AssertionError):
        replay(said, load_backend(f"{FAULTY}:{fault}").implementation)
    right = load_backend(RIGHT).implementation
    right.plan_attention = lambda *_: None
    replay(said, right)


class Idle:
    """Has every operation, and writes nothing."""

    def __getattr__(self, name):
        if name not in protocol.OPERATIONS:
            raise AttributeError(name)
        return lambda *_: None


@named("operation", OPERATIONS)
def test_every_operation_gets_a_script_that_tells_wrong_from_right(failing, operation):
    said = failing(f"{__name__}:Idle", typical(operation))
    with pytest.raises(AssertionError):
        replay(said, Idle())
    replay(said, plain)


class ReturnsWrongHistory(faulty.AllocatesItsOutput, faulty.InheritsHistory):
    pass


def test_several_steps_with_the_builders_buffers_and_a_returned_output(failing):
    steps = Generation(steps=((1, 2), (3, 0), (1, 1)))
    said = failing(f"{__name__}:ReturnsWrongHistory", lambda rig: check(rig, GENERATION, steps))
    with pytest.raises(AssertionError):
        replay(said, ReturnsWrongHistory())
    replay(said, faulty.AllocatesItsOutput())


_ALONE = """
def paged_attention(q, k_cache, v_cache, out, batch, scoring, step):
    raise IndexError(f"{batch.max_query_len} {tuple(q.shape[1:])}")
"""
_WITHOUT_INFERCTS = """
import runpy, sys
sys.modules["infercts"] = sys.modules["safetensors"] = None
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


@pytest.mark.slow
def test_script_needs_only_torch_and_the_backend_and_names_no_folder(failing, tmp_path):
    (tmp_path / "mine.py").write_text(_ALONE)
    script = Path(failing(str(tmp_path / "mine.py"), typical(ATTENTION)).partition(": ")[2])
    assert str(tmp_path) not in script.read_text()
    command = [sys.executable, "-c", _WITHOUT_INFERCTS, script]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ran.stderr.endswith("IndexError: 1 (6, 128)\n")


_ON_TRITON = """
import os
from infercts.backends import builtin
from infercts.backends.builtin import plan_attention

def paged_attention(q, k_cache, v_cache, out, *rest):
    builtin.paged_attention(q, k_cache, v_cache, out, *rest)
    out[:, 0, 0] += "MENDED" not in os.environ
"""


@pytest.mark.slow
def test_script_of_a_triton_kernel_passes_once_it_is_mended(failing, shell, tmp_path):
    (tmp_path / "mine.py").write_text(_ON_TRITON)
    script = Path(failing(str(tmp_path / "mine.py"), typical(ATTENTION)).partition(": ")[2])
    module = ".".join(script.relative_to(tmp_path).with_suffix("").parts)
    assert "AssertionError: 2 of 1536 elements are wrong" in shell(module).stdout
    assert shell(module, MENDED="1").stdout.endswith("The failure did not happen.\n")


def test_number_and_size_are_bounded_and_nothing_is_overwritten(failing, monkeypatch, tmp_path):
    monkeypatch.setattr(saving, "MOST_CASES", 2)
    said = [failing(f"{__name__}:Idle", typical(ATTENTION)) for _ in range(3)]
    assert len(set(said)) == 3
    assert said[2].endswith("holds 2 already, which is the limit.")
    monkeypatch.setattr(program, "MOST_BYTES", 2**10)
    assert "its tensors take more than" in failing(f"{__name__}:Idle", typical(ATTENTION))
    assert len(list((tmp_path / "saved").iterdir())) == 2


class FailsOnce:
    calls = 0

    def paged_attention(self, q, k_cache, v_cache, out, *rest):
        plain.paged_attention(q, k_cache, v_cache, out, *rest)
        self.calls += 1
        out += self.calls == 1


@pytest.mark.parametrize("ahead", [False, True])
def test_failure_that_does_not_come_again_stands_and_gets_no_script(failing, tmp_path, ahead):
    said = failing(f"{__name__}:FailsOnce", typical(ATTENTION), writes_ahead=ahead)
    assert said == "No reproducer, since the case passed when it was run again."
    assert not list(tmp_path.rglob(SCRIPT))


def test_named_case_is_saved_before_each_call_and_removed_if_it_passes(rig_with, tmp_path):
    rig, seen = rig_with(RIGHT, reproducers=Reproducers(tmp_path, writes_ahead=True)), []
    backend = rig.setup.backend.implementation
    right = backend.paged_attention

    def spy(q, *rest):
        saved = [load_file(path)["q"] for path in tmp_path.rglob(TENSORS)]
        seen.append([torch.equal(it.view(torch.int16), q.cpu().view(torch.int16)) for it in saved])
        right(q, *rest)

    backend.paged_attention = spy
    typical(ATTENTION)(rig)
    assert (seen[0], list(tmp_path.iterdir())) == ([True], [])
