"""A run that is killed keeps what it finished, and --resume and shards run each case once."""

import pytest

from infercts.errors import InputError
from infercts.results.folder import Keeper
from infercts.results.journal import Finished
from infercts.results.reading import read_result
from suite.selftest.results.made_up import case, result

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
