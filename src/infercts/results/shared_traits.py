"""Finds what failing cases share and passing ones lack, where chance cannot explain it.

A set of cases is an integer with a bit for each.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from infercts.results.records import Case

_CHANCE = 0.01  # that any of the traits tried would fit so well, if cases failed at random
_MOST_TRAITS = 3
_CONDITION_FIELDS = "off", "also"


@dataclass(frozen=True)
class Finding:
    traits: list[str]  # in words; every one of the failing cases has them all
    passed: int  # the cases that they were compared with
    passed_alike: int  # those of them that have the traits too


def inputs(case: Case) -> dict[str, str]:
    """A feature has an empty value."""
    return {name: value for name, _, value in (w.partition("=") for w in case.inputs.split())}


class Comparison:
    """Failing and passing cases of one operation."""

    def __init__(self, failed: Sequence[Case], passed: Sequence[Case]) -> None:
        self._cases = [*failed, *passed]
        self.failed = (1 << len(failed)) - 1
        self._all = (1 << len(self._cases)) - 1
        self._passed = self._all - self.failed
        self._values: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        self._classes: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for number, case in enumerate(self._cases):
            for table, given in (self._values, inputs(case)), (self._classes, case.traits):
                for name, value in given.items():
                    table[name][value] |= 1 << number
        for name in _CONDITION_FIELDS:  # the diagnosis has tried these, which is surer
            self._values.pop(name, None)

    def cases(self, chosen: int) -> list[Case]:
        return [case for number, case in enumerate(self._cases) if chosen >> number & 1]

    def shared(self, failed: int) -> Finding | None:
        """Each trait must rule out more passing cases than chance would, after those before it."""
        candidates = {words: has for words, has in self._traits(failed) if has & failed == failed}
        tried = 2 * len(self._values) + len(self._classes)
        alike = self._passed
        found: list[str] = []
        while candidates and alike and len(found) < _MOST_TRAITS:
            best = min(candidates, key=lambda words: (candidates[words] & alike).bit_count())
            left = candidates[best] & alike
            if _chance(failed, failed, left, alike) * tried > _CHANCE:
                break
            alike = left
            found.append(best)
        return Finding(found, self._passed.bit_count(), alike.bit_count()) if found else None

    def always_failing(self, failed: int) -> int:
        """The most of these cases that have one or two traits with which no case passed."""
        singles = [has for values in self._values.values() for has in values.values()]
        singles = [*{has for has in singles if (has & failed).bit_count() > 1}]
        pairs = [a & b for a, b in itertools.combinations(singles, 2)]
        for options in singles, pairs:
            pure = (has & failed for has in options if not has & self._passed)
            best = max(pure, key=lambda own: (own.bit_count(), own), default=0)
            if best and _chance(best, failed, 0, self._passed) * len(options) <= _CHANCE:
                return best
        return 0

    def _traits(self, failed: int) -> Iterator[tuple[str, int]]:
        """With the cases that have each. The plainest come first, since they win a tie."""
        for name, values in sorted(self._values.items(), key=lambda pair: "" not in pair[1]):
            for value, has in values.items():
                yield f"{_spaced(name)} {value}".strip(), has
        for name, values in self._values.items():
            present = sum(values.values())
            yield from _ranges(_spaced(name), values, failed)
            yield f"no {name}" if "" in values else f"the default {name}", self._all - present
            yield f"{name} set", present
        for axis, classes in self._classes.items():
            unknown = self._passed & ~sum(classes.values())  # so they count against the trait
            for name, has in classes.items():
                yield f"{axis} {name}", has | unknown


def _spaced(name: str) -> str:
    return name.replace("_", " ")


def _ranges(name: str, values: dict[str, int], failed: int) -> Iterator[tuple[str, int]]:
    numbers = {int(v): has for v, has in values.items() if v.isdecimal() and len(v) < 20}
    if failing := [number for number, has in numbers.items() if has & failed]:
        least, most = min(failing), max(failing)
        yield f"{name} at least {least}", sum(has for n, has in numbers.items() if n >= least)
        yield f"{name} at most {most}", sum(has for n, has in numbers.items() if n <= most)
        for power in 2, 8, 16:
            unaligned = sum(has for n, has in numbers.items() if n % power)
            yield f"{name} not a multiple of {power}", unaligned
        yield f"{name} not a power of two", sum(has for n, has in numbers.items() if n & (n - 1))


def _chance(failed_with: int, failed: int, passed_with: int, passed: int) -> float:
    """Fisher's exact test, where every failing case has the trait or no passing one has."""
    a, f, b, p = (cases.bit_count() for cases in (failed_with, failed, passed_with, passed))
    return math.exp(_log_choose(f, a) + _log_choose(p, b) - _log_choose(f + p, a + b))


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
