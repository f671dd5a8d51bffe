"""`infercts history`: its rows, what it finds, and what it does not find in noise."""

import re
import shutil
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

from infercts.provenance import KIT
from infercts.results.files import as_json
from infercts.results.history.cards import cards_of
from infercts.results.history.page import History
from infercts.results.history.runs import read_runs
from infercts.results.history.trends import drifts
from infercts.results.merging import merged
from infercts.results.records import Claim, Part, Shard
from suite.naming import named
from suite.selftest.results.made_up import case, result, stack
from suite.selftest.results.test_report import HOSTILE, Page

pytestmark = pytest.mark.selftest


def on(night, hours=0):
    return datetime(2030, 1, 1, 22, tzinfo=timezone.utc) + timedelta(night, hours=hours)


def write(folder, run):
    folder.mkdir(parents=True)
    (folder / "result.json").write_bytes(as_json(run))


def test_month_shows_a_drift_a_step_and_cases_that_come_and_go(command, tmp_path):
    noise = np.random.default_rng(0)
    for night in range(30):
        levels = {"creeps": 1.004**night, "jumps": 1.2 if night >= 20 else 1, "steady": 1}
        cases = [
            case(id=name, figures={"microseconds": 100 * level * noise.normal(1, 0.005)})
            for name, level in levels.items()
        ]
        cases += [case(id="loosens", bound_used=0.3 + night / 100)]
        cases += [case("failed" if night in (3, 9, 17) else "passed", "flaky")]
        cases += [case("failed" if night >= 27 else "passed", "broke")]
        cases += [case(id="gone")] * (night < 12)
        own = stack(driver="2" if night >= 20 else "1", card=f"runner-{night % 3}")
        write(tmp_path / "nights" / str(night), result(*cases, started=on(night), stack=own))
    status, said = command("history", "nights")
    assert (status, "2030-01-30: 30" in said, "margins that grew: 3" in said) == (0, True, True)
    assert re.search(r"creeps .* \(\+[89]%\), gradually after 2030-01-10", said), said
    assert re.search(r"jumps .* \(\+2[01]%\), mostly on 2030-01-21, with driver 1 to 2", said)
    assert re.search("loosens .* from 3[45]% to 5[45]% of its error bound, gradually", said)
    text = Page((tmp_path / "history.html").read_text()).text
    assert "flaky comes and goes: it failed in 3 of 30 runs" in text
    assert "broke has failed since 2030-01-28" in text
    assert "gone has not been on the list since 2030-01-12" in text


def _wandering(noise, shape):
    values = noise.normal(0, 0.02, shape)
    for night in range(1, len(values)):
        values[night] += 0.3 * values[night - 1]
    return values


@named(
    "kind",
    {
        "normal": lambda noise, shape: noise.normal(0, 0.05, shape),
        "outliers": lambda noise, shape: noise.standard_t(2, shape) / 50,
        "two levels": lambda noise, shape: noise.choice([0, 0.4], shape),
        "wandering": _wandering,
    },
)
@pytest.mark.parametrize("nights", [15, 60, 365])
def test_noise_is_seldom_a_drift(kind, nights):
    table = np.exp(kind(np.random.default_rng(0), (nights, 1000)))
    assert len(list(drifts(table, is_time=True))) <= (3 if nights == 15 else 0)


def test_drift_below_each_nights_noise_is_found():
    table = np.random.default_rng(0).normal(1, 0.01, (120, 200)) * 1.0007 ** np.c_[:120]
    found = list(drifts(table, is_time=True))
    assert (len(found), sum(it.step is not None for it in found) <= 2) == (200, True)


def test_cards_shards_merges_copies_archives_and_format_1(tmp_path):
    def shard(night, number):
        own = Shard(number=number, count=2, claims=[Claim(target="sm90", arch="sm_90")])
        cases = [case("passed" if n == number else "deselected", f"c{n}") for n in (1, 2)]
        card = stack(name="spread", card=str(number))
        return result(*cases, claims=[], shard=own, started=on(night, 2 * number - 2), stack=card)

    for night, numbers in enumerate([(1, 2), (1, 2), (2,)]):
        for number in numbers:
            write(tmp_path / f"{night}/shard-{number}", shard(night, number))
    write(tmp_path / "0/merged", merged([(str(n), shard(0, n)) for n in (1, 2)]))
    for night, number in (0, 0), (0, 1), (1, 0), (1, 1):
        fields = {"card": Part(number=number, count=2), "stack": stack(card=f"id{number}")}
        write(tmp_path / f"{night}/card-{number}", result(case(), started=on(night), **fields))
    shutil.copytree(tmp_path / "1", tmp_path / "baseline")
    write(tmp_path / "1/earlier-1", result(case("failed"), started=on(1, 1)))
    shutil.make_archive(tmp_path / "old", "zip", KIT / "measurements/h100", "result.json")
    found = read_runs(tmp_path)
    rows = {card.name: [run.verdict for run in card.runs] for card in cards_of(found)}
    assert (found.left_out, len(rows.pop(min(rows)))) == ([], 1)
    assert rows == {
        "card id0 (b, sm90)": ["conformant"] * 2,
        "card id1 (b, sm90)": ["conformant"] * 2,
        "spread (b, sm90)": ["conformant", None, "incomplete"],
    }


def test_night_on_which_the_card_was_gone_stays_in_its_row(tmp_path):
    write(tmp_path / "0", result(case(), started=on(0)))
    write(tmp_path / "1", result(stack=stack(None), problems=["no GPU"], started=on(1)))
    (card,) = cards_of(read_runs(tmp_path))
    assert ([run.verdict for run in card.runs], card.changes) == (["conformant", "incomplete"], {})


def test_damaged_results_are_named_and_nothing_is_overwritten(command, tmp_path):
    write(tmp_path / "nights/good", result(case()))
    for name, text in {"cut": '{"format": 2, "ver', "foreign": "{}"}.items():
        (tmp_path / "nights" / name).mkdir()
        (tmp_path / "nights" / name / "result.json").write_text(text)
    for _ in range(2):
        status, said = command("history", "nights")
        assert (status, "nights/cut/result.json: Unterminated string" in said) == (0, True)
    assert "foreign/result.json: it has no `format`" in (tmp_path / "history.html").read_text()
    assert command("history", "nights/cut")[0] == 2
    status, said = command("history", "nights", "--out=nights/good/result.json")
    assert (status, "is no history page" in said) == (2, True)


def test_text_stays_text(tmp_path):
    for night in range(2):
        figures = {"bound_used": 0.0, "figures": {"microseconds": 1e300 if night else 5}}
        cases = case(id=HOSTILE, operation=HOSTILE, **figures), case("failed", f"{HOSTILE}2")
        own = stack(name=HOSTILE, driver=f"{night}{HOSTILE}")
        write(tmp_path / f"<img src=x{night}>", result(*cases, stack=own, started=on(night)))
    page = Page(History(read_runs(tmp_path)).as_html())
    assert not page.tags & {"script", "img", "link"}
    assert (HOSTILE in page.text, {it[0] for it in page.addresses}) == (True, {"#"})
