"""A run as a list of events, from which its result can be made at any moment."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from infercts.results.causes import without_idle_inputs
from infercts.results.records import Case, Evidence, Health, Outcome, Result, Stack
from infercts.results.verdict import judged

# Where a case reports more than once (phases, cards, attempts), the worst stands.
_WORST_FIRST = [Outcome.CRASHED, Outcome.FAILED, Outcome.UNSUPPORTED, Outcome.SKIPPED]
INTERRUPTED = "the run was interrupted"
CUT_SHORT = "the run did not end: it was killed, its machine was lost, or it is still going"


class _Event(msgspec.Struct, tag=True, omit_defaults=True):
    pass


class Loading(_Event):
    """The backend is about to be imported."""


class Opened(_Event):
    """All that is known before any case runs. When a run is resumed, what it has finished too."""

    result: Result


class Planned(_Event):
    """Every case, as not-run, deselected or missing."""

    cases: list[Case]
    whole_suite: bool
    split_digest: str = ""
    unknown_cases: list[str] = []  # that --case names


class Joined(_Event):
    """A stack that cases will run on. A case's `stack` counts these events."""

    stack: Stack


class Began(_Event):
    """Only where no worker runs the case, so that its crash would end the run."""

    case: Case


class Finished(_Event):
    case: Case
    kernels: list[str] = []


class Examined(_Event):
    """A card's health: before the run, and again once that has ended."""

    health: Health


class Problem(_Event):
    text: str
    is_bad_input: bool = False


class Notice(_Event):
    """For the terminal alone."""

    text: str


class Broke(_Event):
    """The harness itself failed."""

    traceback: str


class Closed(_Event):
    """pytest has returned, with this status."""

    status: int


Event = (
    Loading
    | Opened
    | Planned
    | Joined
    | Began
    | Finished
    | Examined
    | Problem
    | Notice
    | Broke
    | Closed
)
decode_event = msgspec.json.Decoder(Event).decode


def as_line(event: Event) -> bytes:
    return msgspec.json.encode(event) + b"\n"


def worse(first: Case, second: Case) -> Case:
    def rank(case: Case) -> tuple[int, bool]:
        place = _WORST_FIRST.index(case.outcome) if case.outcome in _WORST_FIRST else 99
        return place, case.evidence is Evidence.SILICON

    return min(first, second, key=rank)


class Journal:
    def __init__(self, opening: Result, events: Iterable[Event] = ()) -> None:
        self.header = opening
        self.planned = {case.id: case for case in opening.cases}
        self.finished = {case.id: case for case in opening.cases if case.outcome.is_finished}
        self.finished_before = set(self.finished)
        self.problems = list(opening.problems)
        self.stacks = opening.all_stacks if self.finished else []
        self._health = list(opening.health)
        self._joined: list[int] = []  # places in `stacks`
        self._kernels = defaultdict(set, {name: {*seen} for name, seen in opening.kernels.items()})
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        match event:
            case Opened(result):
                # These are known only to the process that started pytest.
                own = "started", "seconds", "required", "card", "resumed", "notices"
                self.header = replace(result, **{name: getattr(self.header, name) for name in own})
            case Planned(cases, whole_suite, split_digest):
                self.planned = {case.id: case for case in cases}
                shard = self.header.shard and replace(self.header.shard, split_digest=split_digest)
                self.header = replace(self.header, whole_suite=whole_suite, shard=shard)
            case Joined(stack):
                self.stacks += [stack] * (stack not in self.stacks)
                self._joined.append(self.stacks.index(stack))
            case Finished(case, kernels):
                self._finish(case)
                if case.operation and kernels:
                    self._kernels[case.operation].update(kernels)
            case Examined(health):
                begun = replace(health, after={})
                self._health = [it for it in self._health if it != begun] + [health]
            case Problem(text) if text not in self.problems:
                self.problems.append(text)
            case Broke(traceback):
                cause = traceback.strip().rpartition("\n")[2]
                self.add(Problem(f"infercts itself failed: {cause}"))

    def _finish(self, case: Case) -> None:
        case = replace(case, stack=self._joined[case.stack] if self._joined else 0)
        if planned := self.planned.get(case.id):
            known = "targets", "subject", "host_only", "model"
            case = replace(case, **{name: getattr(planned, name) for name in known})
        self.finished[case.id] = worse(self.finished.get(case.id, case), case)

    def result(self, seconds: float = 0, *, has_ended: bool = True) -> Result:
        """`seconds` have passed since the run was started or resumed."""
        cases = self.planned | self.finished
        stack, *others = self.stacks or [self.header.stack]
        result = judged(
            replace(
                self.header,
                seconds=round(self.header.seconds + seconds, 1),
                stack=stack,
                other_stacks=others,
                health=self._health,
                kernels={name: sorted(seen) for name, seen in sorted(self._kernels.items())},
                problems=self.problems + [CUT_SHORT] * (not has_ended),
                cases=[cases[case_id] for case_id in sorted(cases)],
            )
        )
        return without_idle_inputs(result)
