"""Known failures that a run excuses, for a reason and for a time."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec
from msgspec.structs import replace

from infercts.errors import InputError, unknown
from infercts.results.records import Outcome, Result, Stack, Waiver, WaiverStatus, WaiverUse
from infercts.yaml_files import Fields, read_yaml

FORMAT = 2  # format 1 had no `outcomes`, and gets their default


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format: int
    waivers: list[Waiver] | None


def read_waivers(path: Path, targets: Collection[str]) -> list[Waiver]:
    try:
        waivers = read_yaml(path, _File, newest_format=FORMAT, prepare=_with_lists).waivers or []
    except InputError as problem:
        raise InputError(
            str(problem).replace("RFC3339 encoded date", "date, not YYYY-MM-DD")
        ) from None
    for index, waiver in enumerate(waivers):
        for name in listed(waiver.target):
            if name not in targets:
                place = f"`$.waivers[{index}].target`"
                raise InputError(f"{path}: {unknown('target', name, targets)} - at {place}")
    return waivers


def _with_lists(fields: Fields) -> Fields:
    """`outcomes: crash` will do for `outcomes: [crash]`."""
    for waiver in fields["waivers"] if isinstance(fields.get("waivers"), list) else ():
        if isinstance(waiver, dict) and isinstance(waiver.get("outcomes"), str):
            waiver["outcomes"] = [waiver["outcomes"]]
    return fields


def listed(one_or_more: str | list[str] | None) -> list[str]:
    return [one_or_more] if isinstance(one_or_more, str) else one_or_more or []


def _matcher(pattern: str) -> Callable[[str], object]:
    """Only `*` is special, since ids are full of brackets."""
    return re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL).fullmatch


def _fits(waiver: Waiver, stack: Stack) -> bool:
    has = stack.described()
    return all(key in has and _matcher(want)(has[key]) for key, want in waiver.stack.items())


def waived(result: Result, targets: list[str]) -> Result:
    """`result` with each case's `waived` and each waiver's status worked out afresh."""
    excused: dict[str, set[str]] = {}
    uses = [_apply(use.waiver, result, targets, excused) for use in result.waivers]
    cases = [
        replace(case, waived=sorted(excused.get(case.id, ())))
        if case.waived or case.id in excused
        else case
        for case in result.cases
    ]
    return replace(result, waivers=uses, cases=cases)


def _apply(
    waiver: Waiver, result: Result, targets: list[str], excused: dict[str, set[str]]
) -> WaiverUse:
    own = {name for name in targets if name in (listed(waiver.target) or targets)}
    stacks = {index for index, stack in enumerate(result.all_stacks) if _fits(waiver, stack)}
    if not own or not stacks:
        return WaiverUse(waiver=waiver, status=WaiverStatus.ELSEWHERE)
    if waiver.expires < (result.resumed[-1].started if result.resumed else result.started).date():
        return WaiverUse(waiver=waiver, status=WaiverStatus.EXPIRED)

    outcomes, failing, idle, fails_otherwise = set(), set(), [], False
    candidates = [case for case in result.cases if case.stack in stacks]
    for pattern in listed(waiver.cases):
        matches = _matcher(pattern)
        named = [case for case in candidates if matches(case.id)]
        outcomes |= {case.outcome for case in named}
        found = [case.id for case in named if case.failure in waiver.outcomes]
        fails_otherwise |= any(case.failure for case in named)
        failing.update(found)
        idle += [] if found else [pattern]
    for case_id in failing:
        excused.setdefault(case_id, set()).update(own)
    if failing:
        return WaiverUse(
            waiver=waiver, status=WaiverStatus.APPLIED, excused=len(failing), idle=idle
        )
    if fails_otherwise:
        return WaiverUse(waiver=waiver, status=WaiverStatus.OTHER_FAILURE)
    # A run of part of the suite cannot know that no case has the name.
    if not outcomes and result.whole_suite:
        return WaiverUse(waiver=waiver, status=WaiverStatus.UNMATCHED)
    needless = Outcome.PASSED in outcomes and not outcomes & {Outcome.DESELECTED, Outcome.NOT_RUN}
    return WaiverUse(
        waiver=waiver, status=WaiverStatus.UNNEEDED if needless else WaiverStatus.UNTRIED
    )


def describe(use: WaiverUse) -> str:
    if use.status is WaiverStatus.EXPIRED:
        return f"expired on {use.waiver.expires}"
    if use.status is not WaiverStatus.APPLIED:
        return str(use.status.value)
    idle = f"; nothing to excuse in {', '.join(use.idle)}" if use.idle else ""
    return f"excuses {use.excused} until {use.waiver.expires}{idle}"
