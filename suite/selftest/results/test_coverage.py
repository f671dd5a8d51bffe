"""The coverage that a result states comes from the crossings that passed."""

import pytest
from msgspec.structs import replace

from infercts.results.records import Combinations
from infercts.results.report import as_html
from infercts.results.summary import closing
from infercts.results.verify import verdict_faults
from suite.selftest.results.made_up import case, result

pytestmark = pytest.mark.selftest

# Three axes of two classes. These four rows hold every pair, and half of the triples.
ROWS = "000", "011", "101", "110"
POSSIBLE = Combinations(pairs=12, main_triples=8, triples=8, main_axes=list("abc"))


def crossings(*outcomes):
    traits = [dict(zip("abc", row, strict=True)) for row in ROWS]
    rows = enumerate(zip(outcomes, traits, strict=False))
    return result(*(case(how, str(n), traits=row, crossed=POSSIBLE) for n, (how, row) in rows))


def test_terminal_and_report_state_it():
    whole = crossings(*["passed"] * 4)
    line = "  sconv: 100% of pairs, 50% of main triples, 50% of all triples (4 passed)"
    assert line in closing(whole)
    assert '<td class="number">100%</td><td class="number">50%</td>' in as_html(whole)


@pytest.mark.parametrize("others", [[], ["failed"], ["skipped"], ["not-run"]], ids=str)
def test_only_a_pass_counts(others):
    coverage = crossings("passed", "passed", "passed", *others).coverage["sconv"]
    assert (coverage.passed, coverage.held.pairs, coverage.possible.pairs) == (3, 9, 12)


def test_verify_notices_a_better_coverage_than_the_cases_give():
    claimed = replace(crossings("passed"), coverage=crossings(*["passed"] * 4).coverage)
    assert list(verdict_faults(claimed)) == ["its coverage does not follow from its cases"]
