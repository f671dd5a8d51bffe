"""What `infercts soak` says of its results, and how a result keeps a card's health."""

import pytest

from infercts.results.journal import Examined, Journal
from infercts.results.records import Health
from infercts.results.soak import as_lines
from infercts.results.text import circumstances
from suite.selftest.results.made_up import case, result

pytestmark = pytest.mark.selftest


def laps(*microseconds, last="passed", wrong=0):
    figures = [
        {"lap": lap, "launches": 5000, "launch_microseconds": time}
        for lap, time in enumerate(microseconds, 1)
    ]
    figures[-1]["wrong"] = wrong
    outcomes = ["passed"] * (len(figures) - 1) + [last]
    cases = [case(it, f"{x['lap']}", figures=x) for it, x in zip(outcomes, figures, strict=True)]
    return result(*cases, claims=[], command="soak")


def said(*results):
    lines = as_lines({f"card-{number}": it for number, it in enumerate(results)})
    return [" ".join(line.split()) for line in lines]


def test_rates():
    assert "sconv 15,000 3 (1 in 5,000) 0 +0%" in said(laps(9, 9, 4, last="failed", wrong=3))
    assert "sconv 10,000 0 1 (1 in 10,000) not timed" in said(laps(9, 9, last="crashed"))


def test_speed_that_sags():
    assert "sconv 15,000 0 0 +20%, which sags" in said(laps(10, 11, 12))
    assert "sconv 15,000 0 0 +5%" in said(laps(10, 13, 10.5))


def test_card_that_stands_out():
    sound, wrong = laps(10, 10), laps(10, 10, last="failed", wrong=1)
    assert said(sound, wrong, laps(12, 12))[-2:] == [
        "card-1 stands out: sconv fails there, and passes on others",
        "card-2 stands out: sconv takes 20% longer there",
    ]
    assert said(wrong, wrong)[-1] == said(sound, sound)[-1] == "No card stands out."


def test_health_after_takes_the_place_of_health_before():
    before = {"PCIe replays": 2, "throttling": "none"}
    journal = Journal(result(case()), [Examined(Health(card="1", before=before))])
    assert (len(journal.result().health), circumstances(journal.result())) == (1, [])
    journal.add(Examined(Health(card="1", before=before, after=before | {"PCIe replays": 5})))
    assert len(journal.result().health) == 1
    assert circumstances(journal.result()) == ["Card 1 had 3 PCIe replays"]
