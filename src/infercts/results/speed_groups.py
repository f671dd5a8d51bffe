"""One backend's times beside those of its fastest peers, by group of workloads."""

from statistics import geometric_mean

from msgspec import Struct

from infercts.results.records import Case, Outcome, Result

_TIMED = "::test_speed["
_UNKNOWN_GROUP = "other"


class Row(Struct, frozen=True, kw_only=True):
    """A field is None where a time that it needs is missing."""

    workload: str
    floor_microseconds: float | None
    microseconds: float | None
    floor_share: float | None  # the floor over the time
    fastest_peer: str | None
    ratio: float | None  # that peer's time over the time


class Group(Struct, frozen=True, kw_only=True):
    """The means are geometric, over the workloads that have the figure."""

    name: str
    compared: int  # workloads that have a ratio
    mean_ratio: float | None
    worst_ratio: float | None
    mean_floor_share: float | None
    workloads: list[Row]


def is_timed(case: Case) -> bool:
    return _TIMED in case.id


def workload_of(case: Case) -> str:
    return case.id.partition("[")[2].removesuffix("]")


def timed_cases(result: Result) -> dict[str, Case]:
    """By workload. One that was wrong before it was timed is wrong, whatever came after."""
    chosen = [case for case in result.cases if case.outcome is not Outcome.DESELECTED]
    timed = {workload_of(case): case for case in chosen if is_timed(case)}
    wrong = {workload_of(case): case for case in chosen if case.outcome.is_failure}
    return timed | wrong


def microseconds_of(case: Case | None) -> float | None:
    return case.figures.get("microseconds") if case and case.outcome is Outcome.PASSED else None


def groups_of(results: list[Result]) -> list[Group]:
    """The first result is the subject, and the others are its peers."""
    columns = [timed_cases(result) for result in results]
    rows: dict[str, list[Row]] = {}
    for workload in dict.fromkeys(name for column in columns for name in column):
        cases = [column.get(workload) for column in columns]
        if ran := [case for case in cases if case and (case.figures or case.outcome.is_failure)]:
            group = next((case.group for case in ran if case.group), _UNKNOWN_GROUP)
            rows.setdefault(group, []).append(_row(workload, results, cases))
    return [_summed_up(name, of_group) for name, of_group in rows.items()]


def _row(workload: str, results: list[Result], cases: list[Case | None]) -> Row:
    own, *others = map(microseconds_of, cases)
    names = (result.stack.backend for result in results[1:])
    peers = {name: took for name, took in zip(names, others, strict=True) if took}
    fastest = min(peers, key=peers.__getitem__, default=None)
    floor = next(filter(None, (it.figures.get("floor_microseconds") for it in cases if it)), None)
    return Row(
        workload=workload,
        floor_microseconds=floor,
        microseconds=own,
        floor_share=floor / own if floor and own else None,
        fastest_peer=fastest,
        ratio=peers[fastest] / own if fastest and own else None,
    )


def _summed_up(name: str, rows: list[Row]) -> Group:
    ratios = [row.ratio for row in rows if row.ratio]
    shares = [row.floor_share for row in rows if row.floor_share]
    return Group(
        name=name,
        compared=len(ratios),
        mean_ratio=geometric_mean(ratios) if ratios else None,
        worst_ratio=min(ratios, default=None),
        mean_floor_share=geometric_mean(shares) if shares else None,
        workloads=rows,
    )
