"""What was asked for must have run: each subject, operation and model."""

from collections import defaultdict

from infercts.protocol import FAMILIES, SUBJECT_OF
from infercts.results.own_cases import name_in
from infercts.results.records import OTHER_SUBJECTS, Case, Evidence, Outcome, Result


def unanswered(result: Result, cases: list[Case], subject: str | None = None) -> list[str]:
    """What these cases leave untried. With `subject`, they are that subject's part of the run."""
    gaps = []
    for name in () if subject else dict.fromkeys([*result.selection.subjects, *result.required]):
        if name in FAMILIES or name in OTHER_SUBJECTS:
            own = [case for case in cases if case.subject == name]
            gaps += _gap(f"{name} was asked for", own, needs_backend=name in FAMILIES)
        elif name in SUBJECT_OF:
            gaps += _gap(f"{name} was asked for", [it for it in cases if it.operation == name])
    # Its selected cases may all lie outside its scope, or be waived.
    selected = [case for case in cases if case.outcome is not Outcome.DESELECTED]
    for operation, own in _by_operation(selected).items():
        if operation in result.scopes:
            gaps += _gap(f"the backend has {operation}", own)
    # A rerun names a model only to find its case, and `bench` to time other cases at its shapes.
    only_names_them = result.command == "bench" or (result.selection.cases and not result.claims)
    for model in () if only_names_them else result.models:
        own = [case for case in cases if case.model == model.name]
        # It needs them even where they do not apply, as when the backend has not opted in.
        needs = {it.operation: [c for c in own if c.operation == it.operation] for it in own}
        needs.pop(None, None)
        for need, needed in needs.items():
            gaps += _gap(f"the model {model.name} needs {need}", needed)
        if not needs and not subject:
            gaps += _gap(f"the model {model.name} was asked for", own)
    gaps += [] if subject else _own_gaps(result, cases)
    if not gaps and not subject and (wanting := [case for case in selected if case.operation]):
        gaps += _gap("the selection is about the backend", wanting)
    return gaps


def _own_gaps(result: Result, cases: list[Case]) -> list[str]:
    """A selection may choose among the cases of --cases, but only --case may leave them all out."""
    selected = defaultdict(list)
    for case in cases:
        if case.outcome is not Outcome.DESELECTED and (name := name_in(case.id)):
            selected[name].append(case)
    if result.selection.own_cases and not selected and not result.selection.cases:
        return ["--cases was given, but none of its cases is selected"]
    return [gap for name, own in selected.items() for gap in _gap(f"{name} was asked for", own)]


def _by_operation(cases: list[Case]) -> dict[str, list[Case]]:
    """A build shows nothing of results, and there may be nothing to build."""
    grouped = defaultdict(list)
    for case in cases:
        if case.operation and case.outcome is not Outcome.NOT_APPLICABLE:
            grouped[case.operation].append(case)
    return grouped


def _gap(asked: str, cases: list[Case], *, needs_backend: bool = True) -> list[str]:
    if any(_answers(case, needs_backend) for case in cases):
        return []
    if any(case.waived for case in cases):
        return [f"{asked}, but none of its cases passed"]
    idle = [case for case in cases if case.outcome is not Outcome.PASSED and case.reason]
    why = f" ({idle[0].reason})" if idle else ""
    return [
        f"{asked}, but none of its cases {'reached the backend' if needs_backend else 'ran'}{why}"
    ]


def _answers(case: Case, needs_backend: bool) -> bool:
    """A failure answers too, and speaks for itself, unless it is waived."""
    if case.outcome is not Outcome.PASSED:
        return bool(case.failure) and not case.waived
    return not needs_backend or bool(case.operation) or case.evidence is Evidence.COMPILED
