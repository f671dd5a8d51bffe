"""Shards are balanced and alike everywhere, and merge into one verdict only if all are there."""

from collections import Counter

import pytest
from msgspec.structs import replace

from infercts.provenance import KIT
from infercts.results import shards
from infercts.results.files import write_result
from infercts.results.merging import merged
from infercts.results.must_pass import read_pin
from infercts.results.records import Claim, Shard
from infercts.results.verdict import exit_status
from suite.naming import named
from suite.selftest.results.made_up import case, result, stack

pytestmark = pytest.mark.selftest


@pytest.mark.parametrize("count", [2, 3, 8, 16])
def test_longest_shard_is_near_the_mean_and_unpinned_cases_move_no_other(count):
    pinned, recorded = read_pin(KIT).of("sm90"), shards.recorded_seconds(KIT)
    places, totals = shards.split(pinned, count, pinned, recorded), Counter()
    for name, shard in places.items():
        totals[shard] += recorded.get(name, 0)
    assert sorted(totals) == list(range(1, count + 1))
    assert max(totals.values()) < 1.2 * totals.total() / count
    more = shards.split([*sorted(pinned, reverse=True), "extra"], count, pinned, recorded)
    assert more.items() >= places.items()


def test_a_property_counts_for_its_time_budget():
    usual, nightly = shards.recorded_seconds(KIT), shards.recorded_seconds(KIT, 60)
    changed = {name: nightly[name] for name in usual if nightly[name] != usual[name]}
    assert changed["suite/attention/test_drawn.py::test_any_step_matches_the_oracle"] == 60
    assert not any("test_seeded" in name for name in changed)


def shard(number, outcome="passed", digest="same", **fields):
    own = Shard(
        number=number, count=2, split_digest=digest, claims=[Claim(target="sm90", arch="sm_90")]
    )
    cases = [case(outcome if n == number else "deselected", f"c{n}") for n in (1, 2)]
    return f"s{number}", result(*cases, claims=[], shard=own, **fields)


def test_shard_claims_no_verdict_and_the_merge_does():
    first, second = shard(1), shard(2, stack=stack(card="another"))
    assert (first[1].verdict, exit_status(first[1])) == (None, 0)
    whole = merged([second, first])
    assert (whole.verdict, whole.claims[0].passed, whole.merged_shards) == ("conformant", 2, 2)
    assert [whole.all_stacks[it.stack].device.id for it in whole.cases] == ["1", "another"]


@pytest.mark.parametrize(("outcome", "status"), [("failed", 1), ("skipped", 10), ("not-run", 10)])
def test_red_shard_is_red_alone_and_merged(outcome, status):
    red = shard(2, outcome)
    assert [exit_status(it) for it in (red[1], merged([shard(1), red]))] == [status] * 2


@named(
    "wrong",
    {
        "missing": ([], "shard 2/2 is missing"),
        "repeated": ([shard(2), shard(2)], "shard 2/2 is repeated: s2, s2"),
        "seed": (
            [shard(2, stack=stack(seed=1))],
            "shard 2/2 (s2): it is of another run: seed is 1",
        ),
        "driver": ([shard(2, stack=stack(driver="9"))], "driver is 9, not 1"),
        "split": ([shard(2, digest="other")], "it split another list of cases"),
        "condition": ([shard(2, conditions_off=["poison"])], "--without is poison, not none"),
        "interrupted": ([shard(2, problems=["stopped"])], "shard 2/2 (s2): stopped"),
    },
)
@pytest.mark.parametrize("own", [stack(), stack(None)], ids=["card", "cpu"])
def test_merge_is_incomplete_by_name(wrong, own):
    others, cause = wrong
    if not own.device and not any(result.stack != stack() for _, result in others):
        others = [(name, replace(result, stack=own)) for name, result in others]
    else:
        own = stack()
    whole = merged([shard(1, stack=own), *others])
    assert whole.verdict == "incomplete"
    assert cause in "; ".join(whole.claims[0].reasons)


def test_damaged_or_foreign_shard_is_refused_and_nothing_is_written(command, tmp_path):
    for name, own in shard(1), shard(2), ("whole", result(case())):
        write_result(own, tmp_path / name)
    assert command("merge", "s1", "lost", "--out", "m")[0] == 10
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    assert "whole: it is no shard" in command("merge", "s1", "whole", "--out", "m")[1]
    assert "--out s1 holds" in command("merge", "s1", "s2", "--out", "s1")[1]
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    with (tmp_path / "s2" / "result.json").open("a") as file:
        file.write(" ")
    status, said = command("merge", "s1", "s2", "--out", "m")
    assert (status, "s2/result.json: it is damaged" in said) == (2, True)
