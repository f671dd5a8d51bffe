"""Groups the failures that look like one fault, and says what sets their cases apart."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from infercts.protocol.conditions import DEFAULT_CONDITIONS
from infercts.results.records import Case, Outcome, Result
from infercts.results.shared_traits import Comparison, Finding, inputs
from infercts.results.text import one_line

_MOST_SYMPTOM = 160
_MOST_SPLITS = 8
_DEFAULTS = {condition.value for condition in DEFAULT_CONDITIONS}


@dataclass(frozen=True)
class Cause:
    subject: str  # an operation, or else a file of cases
    symptom: str
    cases: list[Case]  # the smallest first
    conditions: list[str] | None  # that each of them needs in order to fail; None if not known
    finding: Finding | None

    @property
    def title(self) -> str:
        count = f"{len(self.cases)} case{'s' * (len(self.cases) > 1)}"
        return f"{count} of {self.subject}: {self.symptom}"

    @property
    def evidence(self) -> list[str]:
        """Whole sentences, which claim no more than the cases show."""
        lines = []
        if self.conditions:
            kind = "conditions" if self.conditions[1:] else "condition"
            lines.append(f"Only under the serving {kind} {_listed(self.conditions)}.")
        if found := self.finding:
            them = "that" if len(found.traits) == 1 else "all of that"
            lines.append(
                f"Only with {_listed(found.traits)}. Of {found.passed} comparable cases that "
                f"passed, {found.passed_alike or 'none'} had {them}."
            )
        return lines


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def without_numbers(text: str) -> str:
    """One fault shows with other places and values in each case."""
    text = re.sub(r"\[[-\d, ]*\]( \([^)]*\))?", "", text[:1000])
    number = r"(?<![\w.])-?(0x[0-9a-f]+|\d+(\.\d+)?(e[-+]?\d+)?|inf|nan)\b"
    return one_line(re.sub(number, "N", text))[:_MOST_SYMPTOM]


def causes(cases: Iterable[Case]) -> list[Cause]:
    """Of the failures that no waiver excuses. The largest group comes first."""
    passed, alike = defaultdict(list), defaultdict(list)
    for case in cases:
        if case.outcome is Outcome.PASSED and case.inputs:
            passed[case.operation].append(case)
        elif case.outcome.is_failure and not case.is_excused:
            alike[case.operation or case.id.partition("::")[0], _symptom(case)].append(case)
    found = [
        Cause(subject, symptom, sorted(group, key=_size), conditions, finding)
        for (subject, symptom), failed in alike.items()
        for conditions, needing in _by_conditions(failed)
        for group, finding in _by_traits(
            needing, [case for case in passed[subject] if _ran_under(case, conditions or ())]
        )
    ]
    return sorted(found, key=lambda cause: (-len(cause.cases), cause.cases[0].id))


def _size(case: Case) -> tuple[float, float, str]:
    return case.clues.size if case.clues else math.inf, case.seconds, case.id


def _symptom(case: Case) -> str:
    """Crashes, cases that run no step, and older results have only their message."""
    if case.clues:
        return case.clues.symptom
    lines = [line for line in (case.reason or "").splitlines() if line not in ("", case.id)]
    asserted = [line.removeprefix("E ") for line in lines if line.startswith("E ")]
    said = [line for line in asserted + lines if not re.fullmatch(r"\w+\(.*\)", line)]
    return without_numbers(said[0].partition(". ")[0]) if said else case.outcome.value


def _by_conditions(failed: list[Case]) -> list[tuple[list[str] | None, list[Case]]]:
    """A case that needs a further condition joins those that fail without it."""

    def needed(case: Case) -> tuple[str, ...] | None:
        return None if not case.clues or case.clues.needs is None else tuple(case.clues.needs)

    groups: dict[tuple[str, ...] | None, list[Case]] = {}
    for case in sorted(failed, key=lambda case: len(needed(case) or ())):
        own = needed(case)
        within = (key for key in groups if key and own and {*key} <= {*own})
        groups.setdefault(next(within, own), []).append(case)
    return [(None if key is None else list(key), cases) for key, cases in groups.items()]


def _ran_under(case: Case, conditions: Iterable[str]) -> bool:
    """A pass without the conditions that the fault needs says nothing of it."""
    off, also = ({*inputs(case).get(name, "").split(",")} for name in ("off", "also"))
    return (_DEFAULTS - off | also).issuperset(conditions)


def _by_traits(
    failed: list[Case], passed: list[Case]
) -> Iterator[tuple[list[Case], Finding | None]]:
    """Two faults can have one symptom. Then nothing sets all their cases apart at once."""
    if not passed or not all(case.inputs for case in failed):
        yield failed, None
        return
    comparison = Comparison(failed, passed)
    rest = comparison.failed
    for _ in range(_MOST_SPLITS):
        whole = comparison.shared(rest)
        is_explained = whole and not whole.passed_alike
        if is_explained or (part := comparison.always_failing(rest)) in (0, rest):
            break
        # A part that is merely the surest half of one fault is no cause of its own.
        if whole and not comparison.always_failing(rest - part):
            break
        yield comparison.cases(part), comparison.shared(part)
        rest -= part
    yield comparison.cases(rest), comparison.shared(rest)


def without_idle_inputs(result: Result) -> Result:
    """`inputs` serve only to explain failures, unless a merge or a resumption may yet add some."""
    if result.shard or result.problems:
        return result
    failing = {case.operation for case in result.cases if case.outcome.is_failure}
    cases = [
        replace(case, inputs="") if case.inputs and case.operation not in failing else case
        for case in result.cases
    ]
    return replace(result, cases=cases)
