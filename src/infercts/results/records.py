"""The contents of result.json. docs/results.md describes each field."""

from datetime import datetime
from enum import Enum

from msgspec import Struct

from infercts.protocol import Scope
from infercts.results.builds import Build

FORMAT = 1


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

    @property
    def is_failure(self) -> bool:
        return self in (Outcome.FAILED, Outcome.CRASHED)


class Verdict(str, Enum):
    """Worst first."""

    NONCONFORMANT = "nonconformant"
    INCOMPLETE = "incomplete"
    REHEARSAL = "rehearsal"
    PARTIAL = "partial"
    CONFORMANT = "conformant"


class Suite(Struct, kw_only=True):
    version: str
    commit: str | None


class Device(Struct, kw_only=True):
    name: str
    arch: str
    compute_units: int
    memory_bytes: int
    driver: str
    runtime: str


class Stack(Struct, kw_only=True):
    device: Device | None
    torch: str
    triton: str | None
    python: str
    backend: str
    backend_version: str | None = None
    switches: dict[str, str | None] = {}  # the environment variables that the backend names
    seed: int


class Case(Struct, kw_only=True, omit_defaults=True):
    id: str
    outcome: Outcome
    targets: list[str] = []  # the claimed targets whose must-pass list holds it
    operation: str | None = None  # None for a case that calls no backend
    evidence: Evidence | None = None
    arch: str | None = None  # of the GPU that it ran on
    bound_used: float | None = None
    figures: dict[str, float] = {}  # what it measured
    builds: list[Build] = []
    seconds: float = 0.0
    reason: str | None = None
    rerun: str | None = None


class Claim(Struct, kw_only=True):
    target: str
    arch: str | None  # None for a GPU that has no target
    verdict: Verdict = Verdict.INCOMPLETE
    reasons: list[str] = []
    must_pass: int = 0
    passed: int = 0
    only_on_silicon: list[str] = []  # what a rehearsal leaves unshown


class Result(Struct, kw_only=True):
    format: int = FORMAT
    verdict: Verdict
    claims: list[Claim]
    suite: Suite
    started: datetime
    seconds: float
    stack: Stack
    scopes: dict[str, Scope]  # one for each operation that the backend has
    kernels: dict[str, list[str]] = {}  # by operation: entry points called, Triton kernels seen
    conditions_off: list[str]
    whole_suite: bool  # False where the must-pass lists may be missing cases
    problems: list[str]  # whatever cut the run short
    cases: list[Case]
