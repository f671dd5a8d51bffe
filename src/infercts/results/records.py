"""The contents of result.json. docs/results.md describes each field."""

from datetime import date, datetime
from enum import Enum
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, json

from infercts.protocol import Scope
from infercts.results.builds import Build
from infercts.results.card_memory import CardMemory
from infercts.targets import card_model

FORMAT = 2
# The subjects that are no family of operations.
OTHER_SUBJECTS = {
    "memory": "llama.cpp's memory use",
    "platform": "what kernels take for granted about a card",
}
NOT_TESTED = ("interconnect",)

Text = Annotated[str, Meta(min_length=1)]


class Evidence(str, Enum):
    SILICON = "silicon"
    CPU = "cpu"
    COMPILED = "compiled"
    RECORDED = "recorded"


class Outcome(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    CRASHED = "crashed"
    UNSUPPORTED = "unsupported"  # refused by the backend, inside its scope
    OUT_OF_SCOPE = "out-of-scope"
    NOT_APPLICABLE = "not-applicable"
    SKIPPED = "skipped"  # cannot run on this machine
    DESELECTED = "deselected"
    NOT_RUN = "not-run"  # selected, but the run ended first
    MISSING = "missing"  # on the pinned list, but no longer in the suite

    @property
    def is_failure(self) -> bool:
        return self in (Outcome.FAILED, Outcome.CRASHED)

    @property
    def is_finished(self) -> bool:
        """Whether a run got to the case."""
        return self not in (Outcome.DESELECTED, Outcome.NOT_RUN, Outcome.MISSING)


class FailureKind(str, Enum):
    """How a case went wrong. A waiver's `outcomes` name these."""

    WRONG_RESULT = "wrong-result"
    ERROR = "error"  # an exception or a GPU fault
    CRASH = "crash"  # a dead or hung worker
    UNSUPPORTED = "unsupported"


class Verdict(str, Enum):
    """Worst first."""

    NONCONFORMANT = "nonconformant"
    INCOMPLETE = "incomplete"
    REHEARSAL = "rehearsal"
    WAIVED = "waived"
    PARTIAL = "partial"
    CONFORMANT = "conformant"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)

    @property
    def is_green(self) -> bool:
        return self not in (Verdict.NONCONFORMANT, Verdict.INCOMPLETE)


class Suite(Struct, kw_only=True):
    version: str
    commit: str | None
    digests: dict[str, str] = {}  # of each of its parts


class Device(Struct, kw_only=True):
    name: str
    arch: str
    compute_units: int
    memory_bytes: int
    driver: str
    runtime: str
    id: str | None = None  # the card's UUID
    pci: str | None = None

    @property
    def model(self) -> str:
        return card_model(self.name, self.arch, self.compute_units, self.memory_bytes)


class Stack(Struct, kw_only=True):
    host: str | None = None  # None for the machine that the run was started on
    device: Device | None
    torch: str
    triton: str | None
    python: str
    backend: str
    backend_version: str | None = None
    backend_digest: str | None = None
    switches: dict[str, str | None] = {}  # the environment variables that the backend names
    seed: int
    search_seed: int | None = None  # what Hypothesis was seeded with, besides `seed`
    hypothesis: str | None = None

    def described(self) -> dict[str, str]:
        """Whatever it knows, under the names that waivers and comparisons use."""
        card = self.device
        known = {"host": self.host, "device": card.name if card else "cpu"}
        if card:
            known |= {"card_id": card.id, "driver": card.driver, "runtime": card.runtime}
        for name in "torch", "triton", "python", "backend", "backend_version", "backend_digest":
            known[name] = getattr(self, name)
        return {name: value for name, value in (known | self.switches).items() if value is not None}


class Example(Struct, kw_only=True):
    """The input on which a property failed, and all else that its tensors depend on."""

    seed: int
    target: str
    input: dict[str, Any]

    @property
    def option(self) -> str:
        return f"--example={json.encode(self.input).decode()}"


class WrongMap(Struct, kw_only=True):
    """Where a tensor is wrong. Its first dimension gives the rows, and all others the columns."""

    name: str
    shape: list[int]
    wrong_rows: int
    wrong_columns: int
    # A word for each band of rows. In a cell no element is wrong (.), some are (+), or all (#).
    cells: Annotated[str, Meta(pattern=r"^[.+#]{1,64}( [.+#]{1,64}){0,63}$")]


class Clues(Struct, kw_only=True, omit_defaults=True):
    """By which a failure is grouped with others."""

    symptom: str
    size: int  # bytes of the case's tensors
    needs: list[str] | None = None  # the serving conditions that it needs; None if not known
    map: WrongMap | None = None


class Combinations(Struct, kw_only=True):
    """Counts of the combinations of an operation's classes, each from another axis."""

    pairs: int
    main_triples: int
    triples: int
    main_axes: list[str]


class Coverage(Struct, kw_only=True):
    passed: int  # crossings
    held: Combinations  # by those
    possible: Combinations  # inside the backend's scope


class Case(Struct, kw_only=True, omit_defaults=True):
    id: str
    outcome: Outcome
    targets: list[str] = []  # the claimed targets whose must-pass list holds it
    subject: str | None = None
    host_only: bool = False  # it touches neither card nor backend
    model: str | None = None  # the --model whose shapes it has
    operation: str | None = None  # None for a case that calls no backend
    traits: dict[str, str] = {}  # of a crossing: its class on each of the operation's axes
    crossed: Combinations | None = None  # of a crossing: all that the backend's scope has
    group: str | None = None  # of a workload, within which its speed is summed up
    inputs: str = ""  # its features, sizes and fields; kept only where they may explain a failure
    failure: FailureKind | None = None
    clues: Clues | None = None
    evidence: Evidence | None = None
    arch: str | None = None  # of the GPU that it ran on
    stack: int = 0  # its place in `Result.all_stacks`
    bound_used: float | None = None
    figures: dict[str, float] = {}  # what it measured
    builds: list[Build] = []
    seconds: float = 0.0
    reason: str | None = None
    output: str | None = None  # what a failing case printed; it is never stored
    rerun: str | None = None
    example: Example | None = None
    waived: list[str] = []  # the targets for which a waiver excuses it

    @property
    def is_excused(self) -> bool:
        return bool(self.waived) and set(self.waived) >= set(self.targets)

    @property
    def reached_backend(self) -> bool:
        return bool(self.operation) and (self.outcome is Outcome.PASSED or self.outcome.is_failure)


StackKey = Literal[
    "device", "card_id", "driver", "runtime", "torch", "triton", "backend", "backend_version"
]


class Waiver(Struct, kw_only=True, forbid_unknown_fields=True):
    cases: Text | Annotated[list[Text], Meta(min_length=1)]
    target: Text | Annotated[list[Text], Meta(min_length=1)] | None = None  # None for any
    stack: dict[StackKey, Text] = {}
    outcomes: Annotated[list[FailureKind], Meta(min_length=1)] = field(
        default_factory=lambda: [FailureKind.WRONG_RESULT]
    )
    reason: Text
    link: Text
    expires: date  # its last day


class WaiverStatus(str, Enum):
    APPLIED = "applied"
    EXPIRED = "expired"
    UNNEEDED = "no longer needed"
    OTHER_FAILURE = "its cases fail in a way that its outcomes do not list"
    UNTRIED = "its cases did not run"
    UNMATCHED = "matches no case"
    ELSEWHERE = "for another target or stack"


class WaiverUse(Struct, kw_only=True):
    waiver: Waiver
    status: WaiverStatus = WaiverStatus.UNMATCHED
    excused: int = 0  # cases
    idle: list[str] = []  # its patterns that excuse nothing


class Standing(Struct, kw_only=True):
    """How a must-pass list fared, or one subject's part of it."""

    verdict: Verdict = Verdict.INCOMPLETE
    reasons: list[str] = []
    must_pass: int = 0
    passed: int = 0
    waived: int = 0
    on_card: int = 0  # of those that passed
    host_only: int = 0  # of those that must pass
    host_only_passed: int = 0


class Claim(Standing, kw_only=True):
    target: str
    arch: str | None  # None for a GPU that has no target
    subjects: dict[str, Standing] = {}
    list_version: int | None = None  # of the pinned must-pass list
    list_digest: str | None = None
    only_on_silicon: list[str] = []  # what a rehearsal leaves unshown


class Model(Struct, kw_only=True):
    name: str
    digest: str  # of its configuration's files, or of its GGUF's header
    shapes: dict[str, Any]


class Selection(Struct, kw_only=True, omit_defaults=True):
    """Which cases were asked for."""

    targets: list[str] = []
    markers: str = ""  # -m
    keywords: str = ""  # -k
    paths: list[str] = []
    cases: list[str] = []  # --case
    subjects: list[str] = []  # those that -m names
    own_cases: list[str] = []  # of --cases: each one's name, and its digest in brackets


class Part(Struct, kw_only=True):
    """One of the results that a qualification is spread over."""

    number: Annotated[int, Meta(ge=0)]
    count: Annotated[int, Meta(ge=1, le=1000)]

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"


class Shard(Part, kw_only=True):
    split_digest: str = ""  # the same in all shards of one run
    claims: list[Claim] = []  # those that get a verdict once the shards are merged


class Resumption(Struct, kw_only=True):
    started: datetime
    finished_before: int  # cases


class Health(Struct, kw_only=True):
    """A card's error counters and throttling, as far as NVML or amdsmi offers them."""

    card: str  # its UUID, or else its place on the bus
    before: dict[str, int | str]
    after: dict[str, int | str] = {}  # empty if the run did not end

    def changes(self) -> list[str]:
        found = []
        for name, now in self.after.items():
            then = self.before.get(name)
            if isinstance(now, int) and isinstance(then, int) and now > then:
                found.append(f"{now - then:,} {name}")
            elif isinstance(now, str) and now != "none":
                found.append(f"{name} at the end ({now})")
        return found


class Result(Struct, kw_only=True):
    format: int = FORMAT
    verdict: Verdict | None  # None for a run that passed, and claims no verdict
    reasons: list[str] = []  # why a run with no claims did not pass
    claims: list[Claim]
    suite: Suite
    started: datetime
    seconds: float
    command: str = "qualify"  # or check, bench, soak, compile or pytest
    selection: Selection = field(default_factory=Selection)
    options: list[str] = []  # all that pytest was given
    required: list[str] = []  # by --require
    models: list[Model] = []
    card: Part | None = None  # under --each-device
    shard: Shard | None = None
    merged_shards: int = 0
    resumed: list[Resumption] = []
    stack: Stack
    other_stacks: list[Stack] = []  # of workers on other cards or hosts
    scopes: dict[str, Scope]  # one for each operation that the backend has
    kernels: dict[str, list[str]] = {}  # by operation: entry points called, Triton kernels seen
    health: list[Health] = []  # of each card on the machine that the run was started on
    coverage: dict[str, Coverage] = {}  # by operation
    conditions_off: list[str]
    whole_suite: bool  # False where the must-pass lists may be missing cases
    problems: list[str]  # whatever cut the run short
    notices: list[str] = []  # what was odd, and changes no verdict
    not_tested: list[str] = []
    card_memory: CardMemory | None = None  # advisory, and from `qualify` alone
    waivers: list[WaiverUse] = []
    cases: list[Case]

    def health_lines(self) -> list[str]:
        changed = (card for card in self.health if card.changes())
        return [f"Card {it.card} had {', '.join(it.changes())}" for it in changed]

    @property
    def all_stacks(self) -> list[Stack]:
        return [self.stack, *self.other_stacks]

    @property
    def is_green(self) -> bool:
        return self.verdict is None or self.verdict.is_green

    @property
    def rank(self) -> int:
        """A pass that claims no verdict qualifies no card, like a rehearsal."""
        return (self.verdict or Verdict.REHEARSAL).rank

    @property
    def headline(self) -> str:
        return self.verdict.value if self.verdict else "no verdict"
