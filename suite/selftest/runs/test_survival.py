"""Whatever a backend does to its process, the run ends with a whole result."""

import signal
from functools import partial

import pytest

from infercts.harness.session import interrupts

pytestmark = pytest.mark.selftest

HARMFUL = "suite.selftest.backends.harmful"
METADATA = "suite/sconv/test_metadata.py"


@pytest.fixture
def qualify_metadata(qualify, pytestconfig):
    """Runs these cases of `test_metadata`, in the file's order, on one worker."""

    def run(backend, names, *options, **variables):
        chosen = [f"--case={METADATA}::test_metadata[{name}]" for name in names]
        arguments = pytestconfig.rootpath / METADATA, *chosen, "-n", "1", *options
        finished, result = qualify(f"--backend={backend}", "--", *arguments, **variables)
        cases = {case["id"].partition("test_metadata[")[2][:-1]: case for case in result["cases"]}
        return finished, result, {name: cases[name] for name in names}

    return run


@pytest.mark.slow
def test_each_kind_of_death_fails_its_own_case(qualify_metadata):
    expected = {
        "8x1": ("crashed", "Its worker crashed: Segmentation fault"),
        "4x2": ("failed", "left the device in an error state"),
        "2048": ("passed", ""),  # slower than --case-timeout, in a first call
        "ragged": ("crashed", "It hung: it was still running after --case-timeout=4 seconds"),
        "500x1": ("crashed", "It hung: it was still running after --build-timeout=12 seconds"),
        "long-padding": ("passed", ""),
    }
    limits = "--case-timeout=4", "--build-timeout=12"
    finished, result, cases = qualify_metadata(f"{HARMFUL}:DiesInEveryWay", expected, *limits)

    assert (finished.returncode, result["verdict"], result["problems"]) == (1, "nonconformant", [])
    for name, (outcome, cause) in expected.items():
        assert cases[name]["outcome"] == outcome, finished.stdout
        assert cause in cases[name].get("reason", "")
    for name in "8x1", "ragged":
        assert "harmful.py" in cases[name]["reason"]
        assert expected[name][1] in finished.stdout
        assert "--case-timeout=4" in cases[name]["rerun"]


@pytest.mark.slow
def test_dead_card_ends_the_run_and_says_so(qualify_metadata):
    finished, result, cases = qualify_metadata(f"{HARMFUL}:KillsTheCard", ["1", "8x1", "4x2"])
    assert [case["outcome"] for case in cases.values()] == ["passed", "crashed", "not-run"]
    assert "the card does not work: it has fallen off the bus" in result["problems"][0]
    assert result["problems"][0] in finished.stdout


def test_sigterm_saves_the_result_so_far(qualify_metadata):
    finished, result, cases = qualify_metadata(f"{HARMFUL}:IsCancelled", ["1", "8x1", "4x2"])
    assert (finished.returncode, result["verdict"]) == (10, "incomplete")
    assert [cases[name]["outcome"] for name in ("8x1", "4x2")] == ["not-run"] * 2
    assert result["problems"] == ["the run was interrupted"]


MISHANDLING = """
import os, signal

def {hook}():
    if "PYTEST_XDIST_WORKER" not in os.environ:
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            {reaction}
"""


@pytest.mark.parametrize(
    ("hook", "workers", "reaction"),
    [
        ("pytest_runtest_logstart", 1, "raise RuntimeError('release unlocked lock')"),
        ("pytest_runtest_call", 0, "raise RuntimeError('release unlocked lock')"),
        ("pytest_runtest_call", 0, "pass"),
    ],
    ids=["between-cases", "in-a-case", "swallowed"],
)
def test_signal_that_a_library_mishandles_still_interrupts(
    qualify_metadata, tmp_path, hook, workers, reaction
):
    (tmp_path / "library.py").write_text(MISHANDLING.format(hook=hook, reaction=reaction))
    options = "-p", "library", f"-n{workers}"
    backend = "suite.selftest.backends.right:Right"
    finished, result, cases = qualify_metadata(backend, ["1", "8x1"], *options, PYTHONPATH=tmp_path)
    assert (finished.returncode, result["problems"]) == (10, ["the run was interrupted"])
    assert [case["outcome"] for case in cases.values()] == ["not-run"] * 2


def test_signal_during_start_up_waits_and_a_second_cannot_spoil_the_result(request):
    for number in signal.SIGINT, signal.SIGTERM:
        request.addfinalizer(partial(signal.signal, number, signal.getsignal(number)))
    interrupts.hold()
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        interrupts.allow()
    signal.raise_signal(signal.SIGINT)
    interrupts.ignore()  # or the interrupt would end this run too


@pytest.mark.silicon
def test_device_side_assert_fails_only_its_case(qualify_metadata):
    names = ["8x1", "500x1", "long-padding", "reuse"]
    backend = "suite.selftest.backends.asserting"
    finished, result, cases = qualify_metadata(backend, names, TRITON_INTERPRET="0")

    outcomes = [(case["outcome"], case.get("evidence")) for case in cases.values()]
    passed = ("passed", "silicon")
    assert outcomes == [passed, ("failed", "silicon"), passed, passed], finished.stdout
    assert "device-side assert" in cases["500x1"]["reason"]
    assert (finished.returncode, result["problems"]) == (1, [])
