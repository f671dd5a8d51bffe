"""What one pytest session tests, and how it was asked for."""

import faulthandler
import os
import sys
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pytest

from infercts.backends import Backend, load_backend
from infercts.errors import InputError
from infercts.harness.cases.isolation import backends_settings
from infercts.harness.cases.machine import Machine, this_machine
from infercts.harness.cases.reproducers.saving import Reproducers
from infercts.harness.cases.setup import Setup
from infercts.harness.cases.watchdog import BUILD_TIMEOUT, Watchdog
from infercts.harness.session import events, option_values
from infercts.harness.session.asking import (
    REHEARSED_BY_DEFAULT,
    collects_whole_suite,
    selection_of,
)
from infercts.harness.session.option_values import Files
from infercts.harness.workers.fleet import worker_input
from infercts.models import Shapes
from infercts.protocol.conditions import Conditions
from infercts.results.journal import Loading
from infercts.results.records import Selection, Shard, Stack
from infercts.results.regressions import Regression
from infercts.results.shards import parse_shard
from infercts.targets import PORTABLE, Target, all_targets


@dataclass
class Run:
    config: pytest.Config
    machine: Machine
    backend: Backend
    targets: dict[str, Target]  # all that are known
    selection: Selection
    claimed: tuple[str, ...]  # the targets that get a verdict
    whole_suite: bool  # whether all of it is collected, so that the must-pass lists are known
    shard: Shard | None
    files: Files
    seed: int
    search_seed: int | None  # for Hypothesis alone, so that all other inputs stay as they are
    time_budget: float | None  # for each property
    without: Conditions
    example: str | None
    watchdog: Watchdog
    reproducers: Reproducers | None

    @classmethod
    def from_options(cls, config: pytest.Config) -> "Run":
        option, targets, machine = config.option, all_targets(), this_machine()
        given = worker_input(config)
        if sys.flags.optimize:
            raise InputError("Python runs with -O or PYTHONOPTIMIZE, which turns checks off")
        selection = selection_of(config, machine, targets)
        if given:
            selection = msgspec.json.decode(given["selection"], type=Selection)
            option.markexpr = selection.markers
        whole_suite = collects_whole_suite(config)
        bare = selection.targets == [option.markexpr.strip()] and whole_suite and not option.command
        narrowed = not bare or option.keyword or option.deselect or option.case
        dry = option.collectonly or option.setuponly or option.setupplan
        claims = option.command == "qualify" or not (narrowed or dry)
        # In this order, so that a mistyped option is found before a file or the backend is read.
        return cls(
            config=config,
            machine=machine,
            targets=targets,
            selection=selection,
            claimed=tuple(selection.targets) if claims else (),
            whole_suite=whole_suite and option.example is None,
            shard=parse_shard(option.shard) if option.shard else None,
            seed=option.seed,
            search_seed=given.get("search_seed", option_values.search_seed(option)),
            time_budget=option_values.time_budget(option),
            without=option_values.conditions_off(option),
            example=option_values.example(option),
            watchdog=(watchdog := option_values.watchdog(option, machine)),
            reproducers=option_values.reproducers(config),
            files=(
                msgspec.json.decode(given["files"], type=Files)
                if given
                else option_values.read_files(config, machine)
            ),
            backend=_loaded(option.backend, watchdog),
        )

    def for_workers(self) -> dict[str, Any]:
        """What a worker must not work out for itself, since its host may differ."""
        return {
            "selection": msgspec.json.encode(self.selection),
            "search_seed": self.search_seed,
            "files": msgspec.json.encode(self.files),
        }

    @property
    def named(self) -> tuple[str, ...]:
        """The targets that the command names, or that it stands for."""
        return tuple(self.selection.targets)

    @property
    def models(self) -> list[Shapes]:
        return self.files.models

    @property
    def regressions(self) -> dict[str, Regression]:
        return self.files.regressions

    @property
    def target(self) -> Target:
        """The parameters that portable cases run with."""
        if self.named and self.named[0] != PORTABLE:
            return self.machine.fit(self.targets[self.named[0]])
        if self.machine.card:
            return self.machine.card.target
        return self.targets[REHEARSED_BY_DEFAULT[0]]

    @cached_property
    def setup(self) -> Setup:
        return Setup(
            machine=self.machine,
            backend=self.backend,
            target=self.target,
            seed=self.seed,
            without=self.without,
            watchdog=self.watchdog,
            search_seed=self.search_seed,
            time_budget=self.time_budget,
            example=self.example,
            reproducers=self.reproducers,
        )

    def is_held_to_record(self, case_id: str) -> bool:
        """A card's times say nothing of a rehearsal on it, with another target's parameters."""
        card = self.machine.card
        is_own = not card or card.target.arch == self.target.arch
        return case_id in self.files.timed_cases and is_own

    def speed_record(self, case_id: str) -> dict[str, float] | None:
        records = self.files.speed_records.get(self.machine.card_name, {})
        return records.get(case_id) if self.is_held_to_record(case_id) else None

    def stack(self) -> Stack:
        return self.machine.stack(self.backend, self.seed, self.search_seed)

    def obstacle(self) -> str | None:
        """Why no case should run at all."""
        card, needs_card = self.machine.card, self.config.option.require_device
        if self.machine.fault:
            return f"the card does not work: {self.machine.fault}"
        if self.machine.unusable_driver and (self.claimed or needs_card):
            return self.driver_problem()
        if not needs_card:
            return None
        wanted = [self.targets[name] for name in self.named if name != PORTABLE]
        if card and (not wanted or any(target.arch == card.target.arch for target in wanted)):
            return None
        needed = " or ".join(f"{target.name} ({target.arch})" for target in wanted) or "a GPU"
        present = f"{card.target.description} ({card.target.arch})" if card else "no GPU"
        return f"{needed} is required, and this run has {present}"

    def driver_problem(self) -> str:
        return (
            f"this machine has an {self.machine.unusable_driver} driver, but torch sees no GPU: "
            "check torch's build and the visibility variables, or set TRITON_INTERPRET=1 to "
            "rehearse on the CPU"
        )


RUN = pytest.StashKey[Run]()


def _loaded(name: str, watchdog: Watchdog) -> Backend:
    events.send(Loading())
    here = Path.cwd()
    if events.is_connected():  # the command then says that it hung
        faulthandler.dump_traceback_later(watchdog.limits[BUILD_TIMEOUT], exit=True, file=2)
    try:
        with backends_settings(), warnings.catch_warnings():
            return load_backend(os.path.expanduser(name))  # noqa: PTH111
    finally:
        faulthandler.cancel_dump_traceback_later()
        os.chdir(here)  # workers start here, and look for the backend here
