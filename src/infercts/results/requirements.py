"""--require: a verdict that a result must reach, or a subject or operation that it must hold."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from infercts.errors import OptionError, unknown
from infercts.protocol import FAMILIES, SUBJECT_OF, Condition, Scope
from infercts.results.records import OTHER_SUBJECTS, Outcome, Result, Verdict

_VERDICTS = {verdict.value: verdict for verdict in Verdict}


def checked(names: Iterable[str] | None) -> list[str]:
    known = [*_VERDICTS, *FAMILIES, *OTHER_SUBJECTS, *SUBJECT_OF]
    listed = [name.strip() for given in names or () for name in given.split(",")]
    for name in listed:
        if name not in known:
            raise OptionError(f"--require: {unknown('verdict, subject or operation', name, known)}")
    return list(dict.fromkeys(listed))


def unmet(result: Result, names: Iterable[str]) -> dict[str, str]:
    """Why, for each that the result does not meet."""
    found = {name: "; ".join(_shortfalls(result, name)) for name in names}
    return {name: why for name, why in found.items() if why}


def unmet_in_run(result: Result) -> dict[str, str]:
    """Of those that its run was given. A shard leaves them to the merged result."""
    return unmet(result, [] if result.shard else result.required)


def _shortfalls(result: Result, name: str) -> Iterator[str]:
    if not result.claims or not result.verdict:
        yield "the result claims no verdict"
    elif name not in _VERDICTS:
        yield from _lacks(result, name)
    elif result.verdict.rank < _VERDICTS[name].rank:
        yield f"the verdict is {result.verdict.value}"


def _lacks(result: Result, name: str) -> Iterator[str]:
    """`sconv` names both a subject and one of its operations, and is taken for the subject."""
    is_operation = name in SUBJECT_OF and name not in FAMILIES
    subject = SUBJECT_OF[name] if is_operation else name
    operations = [name] if is_operation else [op for op in SUBJECT_OF if SUBJECT_OF[op] == name]
    if absent := [operation for operation in operations if operation not in result.scopes]:
        yield f"the backend has no {', '.join(absent)}"
        return
    cases = [
        case
        for case in result.cases
        if case.targets and case.subject == subject
        # The operation of a case that did not run is not known.
        if not is_operation or case.operation == name or not case.outcome.is_finished
    ]
    archs = {stack.device.arch for stack in result.all_stacks if stack.device}
    on_its_card = all(claim.arch in archs for claim in result.claims)
    whole = {Outcome.PASSED, Outcome.NOT_APPLICABLE, *[Outcome.SKIPPED] * (not on_its_card)}
    count = Counter(case.outcome for case in cases if case.outcome not in whole)
    yield from (f"{number} {outcome.value}" for outcome, number in count.items())
    if not any(case.outcome is Outcome.PASSED for case in cases):
        yield "none of its cases passed"
    for operation in operations:
        if _narrows(result.scopes[operation], has_gpu=bool(archs)):
            yield f"the scope of {operation} is narrowed: {result.scopes[operation].describe()}"
    if result.conditions_off:
        yield f"serving conditions were turned off: {', '.join(result.conditions_off)}"
    if not result.whole_suite:
        yield "only part of the suite was collected"


def _narrows(scope: Scope, *, has_gpu: bool) -> bool:
    """On the CPU, leaving out a condition that needs a GPU leaves out nothing."""
    moot = {condition.value for condition in Condition if condition.traits.needs_gpu > has_gpu}
    return replace(
        scope, without=tuple(word for word in scope.without if word not in moot)
    ).narrows()
