"""What changed from one result to the next."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum

from infercts.results.records import Case, Outcome, Result, Verdict
from infercts.results.speed import kernel_time

_MARGIN_FACTOR, _MARGIN_STEP = 1.25, 0.05  # a share of the bound must grow by both
_LEAST_SLOWDOWN = 1.03  # clocks drift between runs by more than within one


class Kind(Enum):
    """In the order shown: its heading, and whether it is a regression."""

    WORSE_VERDICT = "The verdict is worse", True
    NEW_RESULT = "A new result that fails", True
    BROKE = "New failures: used to pass", True
    NEW_INPUT = "New failures: on a new input", True
    NEW_CASE = "New failures: did not run before", True
    OTHER_KIND = "Failures that changed their kind", True
    STOPPED = "Stopped running", True
    SLOWER = "Slower", True
    MARGIN = "Error margins that grew", False
    WAIVED = "New failures that are waived", False
    FIXED = "Fixed", False
    UNSEEN = "Not seen again, on other inputs", False
    STILL_FAILING = "Still failing", False

    def __init__(self, heading: str, is_regression: bool) -> None:
        self.heading, self.is_regression = heading, is_regression


@dataclass(frozen=True)
class Change:
    kind: Kind
    subject: str
    detail: str = ""


@dataclass(frozen=True)
class Comparison:
    old: Result | None
    new: Result | None
    setting: dict[str, tuple[str, str]]  # whatever differs in the stack and the suite
    changes: list[Change]

    @property
    def is_regression(self) -> bool:
        return self.new is None or any(change.kind.is_regression for change in self.changes)


def compare(olds: list[Result], news: list[Result]) -> list[Comparison]:
    return [
        Comparison(old, new, _setting_changes(old, new), list(_changes(old, new)))
        if old and new
        else Comparison(old, new, {}, list(_of_new_result(new)))
        for old, new in _pairs(olds, news)
    ]


def _of_new_result(new: Result | None) -> Iterator[Change]:
    if new and not new.is_green:
        yield Change(Kind.NEW_RESULT, new.headline, _reasons(new))
        failing = (case for case in new.cases if case.outcome.is_failure and not case.is_excused)
        yield from (Change(Kind.NEW_CASE, case.id, case.rerun or "") for case in failing)


def _reasons(result: Result) -> str:
    of_claims = (reason for claim in result.claims for reason in claim.reasons)
    return "; ".join(dict.fromkeys([*result.reasons, *of_claims]))


def _card(result: Result) -> Hashable:
    return frozenset(stack.device and stack.device.id for stack in result.all_stacks)


def _model(result: Result) -> Hashable:
    return result.stack.device and result.stack.device.model


def _job(result: Result) -> Hashable:
    claims = result.shard.claims if result.shard else result.claims
    return result.stack.backend, tuple(claim.target for claim in claims), str(result.shard)


def _pairs(olds: list[Result], news: list[Result]) -> list[tuple[Result | None, Result | None]]:
    """The very card first; then one of its model, as when a job lands on another runner."""
    if len(olds) == len(news) == 1:
        return [(olds[0], news[0])]
    likenesses: list[Callable[[Result], Hashable]] = [
        lambda result: (_card(result), _model(result), _job(result)),
        lambda result: (_model(result), _job(result)),
        lambda result: (_card(result), _model(result)),
    ]
    partners: dict[int, int] = {}  # new to old
    for likeness in likenesses:
        for n, new in enumerate(news):
            free = (o for o in range(len(olds)) if o not in partners.values())
            alike = next((o for o in free if likeness(olds[o]) == likeness(new)), None)
            if n not in partners and alike is not None:
                partners[n] = alike
    gone = [(old, None) for o, old in enumerate(olds) if o not in partners.values()]
    return [
        *((olds[partners[n]] if n in partners else None, new) for n, new in enumerate(news)),
        *gone,
    ]


def _setting(result: Result) -> dict[str, str]:
    stacks, setting = [stack.described() for stack in result.all_stacks], {}
    for name in dict.fromkeys(name for stack in stacks for name in stack):
        setting[name] = ", ".join(sorted({stack[name] for stack in stacks if name in stack}))
    others = {
        "targets": ", ".join(claim.target for claim in result.claims),
        "suite": " ".join(filter(None, (result.suite.version, result.suite.commit))),
        "must-pass list": next((claim.list_version for claim in result.claims), None),
        "conditions off": ", ".join(result.conditions_off) or None,
        "seed": result.stack.seed,
        "search seed": result.stack.search_seed,
    }
    return setting | {name: str(value) for name, value in others.items() if value is not None}


def _setting_changes(old: Result, new: Result) -> dict[str, tuple[str, str]]:
    was, now = _setting(old), _setting(new)
    both = {name: (was.get(name, "none"), now.get(name, "none")) for name in was | now}
    return {name: values for name, values in both.items() if values[0] != values[1]}


def _changes(old: Result, new: Result) -> Iterator[Change]:
    # Format 1 called a result with waived cases conformant.
    was_waived = old.verdict is not Verdict.REHEARSAL and any(c.waived for c in old.claims)
    if new.rank < min(old.rank, Verdict.WAIVED.rank if was_waived else old.rank):
        yield Change(Kind.WORSE_VERDICT, new.headline, _reasons(new))
    befores, afters = ({case.id: case for case in result.cases} for result in (old, new))
    for case_id in sorted(befores | afters):
        before, after = befores.get(case_id), afters.get(case_id)
        before = before if before and _ran(before) else None
        if not after or not _ran(after):
            if before:
                why = after and ": ".join(filter(None, (after.outcome.value, after.reason)))
                yield Change(Kind.STOPPED, case_id, why or "not in the result")
            continue
        same = before is not None and _same_inputs(before, old, after, new)
        if before and (change := _changed_kind(before, after)):
            yield change
        elif after.outcome.is_failure:
            yield Change(_failure_kind(before, after, same), case_id, after.rerun or "")
        elif before and before.outcome.is_failure:
            yield Change(Kind.FIXED if same else Kind.UNSEEN, case_id)
        elif before:
            yield from _margin_change(before, after) if same else ()
            yield from _slowdown(before, after) if _model(old) == _model(new) else ()


def _ran(case: Case) -> bool:
    return case.outcome is Outcome.PASSED or case.outcome.is_failure


def _same_inputs(before: Case, old: Result, after: Case, new: Result) -> bool:
    if before.example and after.example:
        return before.example == after.example
    if not any(case.example or "examples" in case.figures for case in (before, after)):
        return old.stack.seed == new.stack.seed
    was, now = ((s.seed, s.search_seed, s.hypothesis) for s in (old.stack, new.stack))
    return was == now


def _changed_kind(before: Case, after: Case) -> Change | None:
    if not (before.outcome.is_failure and after.outcome.is_failure):
        return None
    was, now = ((case.failure or case.outcome).value for case in (before, after))
    is_known = before.failure and after.failure  # format 1 says only failed or crashed
    if (was != now) if is_known else (before.outcome is not after.outcome):
        return Change(Kind.OTHER_KIND, after.id, f"{was} to {now}; {after.rerun or ''}".strip("; "))
    return None


def _failure_kind(before: Case | None, after: Case, same_inputs: bool) -> Kind:
    if before and before.outcome.is_failure:
        return Kind.STILL_FAILING
    if after.is_excused:
        return Kind.WAIVED
    if before is None:
        return Kind.NEW_CASE
    return Kind.BROKE if same_inputs else Kind.NEW_INPUT


def grown_margin(was: float, now: float) -> bool:
    return now > max(was * _MARGIN_FACTOR, was + _MARGIN_STEP)


def _margin_change(before: Case, after: Case) -> Iterator[Change]:
    was, now = before.bound_used, after.bound_used
    if was is not None and now is not None and grown_margin(was, now):
        yield Change(Kind.MARGIN, after.id, f"{was:.0%} to {now:.0%} of its bound")


def _slowdown(before: Case, after: Case) -> Iterator[Change]:
    was, now = before.figures.get("microseconds"), kernel_time(after.figures)
    noise = sum(case.figures.get("noise_microseconds", 0) for case in (before, after))
    if was and now and now > max(was + noise, was * _LEAST_SLOWDOWN):
        detail = f"{was:.1f} to {now:.1f} µs (+{now / was - 1:.0%}; noise {noise:.1f} µs)"
        yield Change(Kind.SLOWER, after.id, detail)
