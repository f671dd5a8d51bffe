"""`infercts faults` on a small sample, and the catalogue against today's source."""

import ast
import json

import pytest

from suite.faults import report
from suite.faults.campaign import Campaign
from suite.faults.fault import Fault, named_faults
from suite.faults.mutants import mutants
from suite.faults.trial import BrokenTrial

pytestmark = pytest.mark.selftest

METADATA = "kernels/sconv/metadata_kernel.py"


def test_every_fault_still_fits_its_file():
    faults = named_faults()
    assert len({fault.name for fault in faults}) == len(faults) >= 60
    for fault in faults:
        assert ast.parse(fault.faulty_text()) and fault.cases  # noqa: PT018


def test_every_explanation_is_of_a_mutant_that_exists():
    assert report.explanations().keys() <= {mutant.name for mutant in mutants(0)}


def test_seed_chooses_the_sample():
    first, again, other = ([mutant.name for mutant in mutants(seed)[:20]] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.slow
def test_quick_sample(shell, tmp_path):
    names = (
        "metadata-padding-left-stale",
        "eps-left-out",
        "ahead_start <= offs_token -> ahead_start <",
    )
    options = [f"--only={name}" for name in names]
    finished = shell("infercts", "faults", *options, "--workers=1", "--out=faults.json")
    assert finished.returncode == 0, finished.stdout
    record = json.loads((tmp_path / "faults.json").read_text())
    assert [trial["usual_check_catches"] for trial in record["named"]] == [False, False]
    assert record["named"][0]["catch"]["case"].startswith("suite/indexer/test_k_store.py::")
    assert record["mutants"][0]["catch"]
    assert "Named faults: 2 of 2 (100.0%) caught" in finished.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status"), [("search-ends-at-256", 0), ("top-k-gives-up", 1)])
def test_smoke_tier_alone(shell, name, status):
    finished = shell("infercts", "faults", "--smoke", f"--only={name}")
    assert finished.returncode == status, finished.stdout
    assert f"Named faults: {1 - status} of 1" in finished.stdout


@pytest.mark.slow
def test_harmless_change_survives_and_a_broken_one_does_not_count():
    only = ("sconv/test_metadata.py::test_later_starts_are_ignored",)
    edits = {"broken": "tl.arange(0, TOKENS + 1)", "harmless": "tl.arange(0, TOKENS) + 0"}
    changes = [
        Fault(name=name, file=METADATA, edits={"tl.arange(0, TOKENS)": new}, only=only)
        for name, new in edits.items()
    ]
    (trial,), not_compiled = Campaign(0, 1, lambda _: None).try_mutants(changes, 1)
    assert (trial.name, trial.catch, not_compiled) == ("harmless", None, 1)
    assert "not explained" in "".join(report.closing([], [trial], 1))


@pytest.mark.slow
@pytest.mark.parametrize("smoke", [False, True])
def test_named_fault_that_does_not_compile_is_no_catch(smoke):
    broken = Fault(name="broken", file=METADATA, edits={"tl.arange(0, TOKENS)": "unknown"})
    with pytest.raises(BrokenTrial, match="broken does not compile"):
        Campaign(0, 1, lambda _: None, smoke).try_named([broken])


@pytest.mark.slow
def test_usual_check_passes_with_no_fault(shell, pytestconfig):
    """Or a campaign would end unfinished, once it had tried every fault."""
    finished = shell("pytest", str(pytestconfig.rootpath / "suite/faults/usual_check.py"))
    assert finished.returncode == 0, finished.stdout
