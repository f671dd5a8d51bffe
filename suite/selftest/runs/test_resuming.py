"""A run that is killed keeps what it finished, and --resume and shards run each case once."""

import pytest
from msgspec.structs import replace

from infercts.errors import InputError
from infercts.results.files import write_result
from infercts.results.folder import Keeper
from infercts.results.journal import Finished
from infercts.results.reading import read_result
from infercts.results.records import Example
from suite.selftest.results.made_up import case, result
from suite.selftest.runs.conftest import METADATA

pytestmark = pytest.mark.selftest

_KILLS_ONCE = """
    def is_wrong(case):
        if case == "4x2" and not os.path.exists("killed"):
            open("killed", "w")
            time.sleep(0.5)
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        return case == "1" and not os.path.exists("killed")
"""


@pytest.mark.slow
def test_killed_run_is_resumed_and_its_failure_stands(try_backend, command, tmp_path):
    killed = try_backend(_KILLS_ONCE)
    assert (killed.returncode, killed.outcomes) == (
        -9,
        {"1": "failed", "4x2": "not-run", "8x1": "passed"},
    )
    assert "the run did not end" in command("verify", "out")[1]

    before = {path: path.read_bytes() for path in (tmp_path / "out").glob("[!.]*")}
    refused = try_backend(_KILLS_ONCE + "    version = '2'", "--resume", "--seed=1")
    assert refused.returncode == 2
    for difference in "backend version is 2, not none", "backend digest", "seed is 1, not 0":
        assert difference in refused.stdout
    assert before == {path: path.read_bytes() for path in (tmp_path / "out").glob("[!.]*")}

    (tmp_path / "calls").unlink()
    resumed = try_backend(_KILLS_ONCE, "--resume")
    assert (resumed.returncode, resumed.outcomes) == (1, killed.outcomes | {"4x2": "passed"})
    assert set((tmp_path / "calls").read_text().split()) == {"4x2"}
    assert (resumed.result["resumed"][0]["finished_before"], resumed.result["problems"]) == (2, [])
    assert command("verify", "out")[0] == 0


def test_journal_has_the_last_word_and_its_damage_is_named(tmp_path):
    Keeper(tmp_path, result(case("not-run"), case("not-run", "b"))).keep([Finished(case("failed"))])
    journal = tmp_path / "journal.jsonl"
    whole = journal.read_bytes()
    journal.write_bytes(whole + b'{"type": "Fini')  # as a lost machine leaves it
    read = read_result(tmp_path / "result.json")
    assert (read.verdict, [it.outcome for it in read.cases]) == (
        "nonconformant",
        ["failed", "not-run"],
    )
    for damaged, cause in (whole + b"?\n", "line 3 is damaged"), (b"", "it does not begin like"):
        journal.write_bytes(damaged)
        with pytest.raises(InputError, match=f"journal.jsonl: {cause}"):
            read_result(tmp_path / "result.json")


@pytest.mark.slow
def test_shards_run_each_case_once_and_their_merge_is_verified(try_backend, command, tmp_path):
    for number in 1, 2:
        run = try_backend("", f"--shard={number}/2")
        assert (run.returncode, run.result["verdict"], "Verdict" in run.stdout) == (0, None, False)
        (tmp_path / "out").rename(tmp_path / f"s{number}")
    assert sorted((tmp_path / "calls").read_text().split()) == ["1", "4x2", "8x1"]
    status, said = command("merge", "s1", "s2", "--out=whole")
    assert (status, "3 of 3 cases passed" in said) == (0, True)
    assert command("verify", "whole")[1].endswith("Intact. Verdict: rehearsal\n")


def test_journal_of_another_run_is_refused(tmp_path):
    ours = result(case("not-run"))
    Keeper(tmp_path / "ours", ours)
    theirs = replace(ours, started=ours.started.replace(hour=1))
    Keeper(tmp_path / "theirs", theirs).keep([Finished(case())])
    (tmp_path / "theirs/journal.jsonl").replace(tmp_path / "ours/journal.jsonl")
    with pytest.raises(InputError, match=r"ours/journal\.jsonl: it is of another run"):
        read_result(tmp_path / "ours/result.json")


_WRONG_FOR_ONE_INPUT = """
    def sconv_seq_metadata(starts, count, actual, *rest):
        if actual != 4321:
            _right(starts, count, actual, *rest)
"""


@pytest.mark.slow
def test_rerun_gives_a_property_the_input_that_only_a_long_search_found(
    try_backend, shell, tmp_path
):
    try_backend(_WRONG_FOR_ONE_INPUT)
    found = Example(seed=0, target="sm120", input={"lengths": [4321]})
    failed = case("failed", f"{METADATA}::test_any_batch_matches_the_oracle", example=found)
    night = replace(read_result(tmp_path / "out/result.json"), cases=[failed])
    write_result(night, tmp_path / "night")
    again = shell("infercts", "check", "--failed-in=night", "--", "-n1")
    assert (again.returncode, "lengths=(4321,)" in again.stdout) == (1, True), again.stdout
