"""What all cases of one process run with. The pytest session builds it from its options."""

from dataclasses import dataclass, field

from infercts.backends import Backend
from infercts.harness.cases.machine import Machine
from infercts.harness.cases.reproducers.saving import Reproducers
from infercts.harness.cases.watchdog import Watchdog
from infercts.protocol.conditions import Conditions
from infercts.targets import Target


@dataclass(kw_only=True)
class Setup:
    machine: Machine
    backend: Backend
    target: Target  # the parameters that portable cases run with
    seed: int
    without: Conditions
    watchdog: Watchdog
    reproducers: Reproducers | None = None
    # For properties.
    search_seed: int | None
    time_budget: float | None
    example: str | None  # as JSON; it takes the place of the search
    # For the fault campaign.
    diagnoses: bool = True  # whether a failure is run again to find the conditions behind it
    interprets_large_cases: bool = False
    # What this process has learnt from its cases so far.
    triton_operations: set[str] = field(default_factory=set)
    last_diagnosis: Conditions = frozenset()
