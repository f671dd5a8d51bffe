"""What one pytest session tests, and how it was asked for."""

import json
import os
import re
import secrets
import shlex
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import pytest

from infercts.backends import DEFAULT_BACKEND, Backend, load_backend
from infercts.errors import InputError, unknown
from infercts.harness.cases.diagnosis import names
from infercts.harness.cases.isolation import backends_settings
from infercts.harness.cases.machine import Machine, this_machine
from infercts.harness.cases.setup import Setup
from infercts.harness.cases.watchdog import BUILD_TIMEOUT, CASE_TIMEOUT, Watchdog
from infercts.models import Shapes, read_model
from infercts.protocol import Condition
from infercts.protocol.conditions import Conditions
from infercts.results.records import Stack
from infercts.results.regressions import Regression, read_regressions
from infercts.results.speed import Records, read_records
from infercts.targets import PORTABLE, Target, all_targets, target_named
from infercts.targets.detect import VISIBILITY_VARIABLES

REHEARSED_BY_DEFAULT = ("sm120", "cdna4")
MUST_PASS = pytest.StashKey[dict[str, list[str]]]()  # case id to the claimed targets that need it
_CASE_SECONDS_ON_GPU, _CASE_SECONDS_ON_CPU = 300, 1800
_BUILD_TO_CASE = 5
_NIGHTLY_SECONDS = 60
_MOST_SECONDS = 10**7
_MODEL_OPTIONS = "tp", "kv_dtype", "max_len"
_Files = tuple[dict[str, Regression], list[Shapes], Records, set[str]]


@dataclass
class Run:
    config: pytest.Config
    machine: Machine
    backend: Backend
    targets: dict[str, Target]  # all that are known
    named: tuple[str, ...]  # the targets that the command names
    claimed: tuple[str, ...]  # those that get a verdict
    qualifying: bool  # under `infercts qualify`, which gives a verdict for any selection
    whole_suite: bool  # whether all of it is collected, so that the must-pass lists are known
    require_device: bool
    seed: int
    search_seed: int | None  # for Hypothesis alone, so that all other inputs stay as they are
    time_budget: float | None  # for each property
    regressions: dict[str, Regression]
    models: list[Shapes]
    speed_records: Records
    timed_cases: set[str]  # those that have a record, and so must pass
    without: Conditions
    example: str | None
    watchdog: Watchdog

    @classmethod
    def from_options(cls, config: pytest.Config) -> "Run":
        option, targets, machine = config.option, all_targets(), this_machine()
        qualifying = option.qualify is not None
        if qualifying and len(config.args) > 1:
            del config.args[0]  # the whole suite, beside which the user's paths would not narrow
        whole_suite = _collects_whole_suite(config)
        orders = orders_of(config)
        if orders:
            named: tuple[str, ...] = orders["named"]
        elif option.qualify:
            named = (target_named(option.qualify).name,)
        elif qualifying:
            named = (machine.card.target.name,) if machine.card else REHEARSED_BY_DEFAULT
        else:
            words = re.findall(r"(not\s+)?(\w+)", option.markexpr)
            named = tuple(word for negated, word in words if word in targets and not negated)
        bare = named == (option.markexpr.strip(),) and whole_suite
        narrowed = not bare or option.keyword or option.deselect or option.case
        dry = option.collectonly or option.setuponly or option.setupplan
        nightly = getattr(option, "hypothesis_profile", None) == "nightly"
        budget = _seconds("--time-budget", option.time_budget)
        if orders:
            regressions, models, records, timed = msgspec.json.decode(orders["files"], type=_Files)
        else:
            saved = [path.expanduser() for path in option.regressions]
            regressions, models = read_regressions(config.rootpath, saved), _models(option)
            records, timed = _speed_records(config, machine)
        with backends_settings():
            backend = load_backend(os.path.expanduser(option.backend))  # noqa: PTH111
        return cls(
            config=config,
            machine=machine,
            backend=backend,
            targets=targets,
            named=named,
            claimed=named if qualifying or not (narrowed or dry) else (),
            qualifying=qualifying,
            whole_suite=whole_suite and option.example is None,
            require_device=option.require_device,
            seed=option.seed,
            search_seed=orders.get("search_seed", _search_seed(option, nightly)),
            time_budget=budget or (_NIGHTLY_SECONDS if nightly else None),
            regressions=regressions,
            models=models,
            speed_records=records,
            timed_cases=timed,
            without=_conditions(option.without),
            example=_json_text(option.example),
            watchdog=_watchdog(option.case_timeout, option.build_timeout, machine),
        )

    def orders(self) -> dict[str, Any]:
        """What a worker must not work out for itself, since its host may differ."""
        files = msgspec.json.encode(
            (self.regressions, self.models, self.speed_records, self.timed_cases)
        )
        return {"named": self.named, "search_seed": self.search_seed, "files": files}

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
        )

    def is_held_to_record(self, case_id: str) -> bool:
        """A card's times say nothing of a rehearsal on it, with another target's parameters."""
        card = self.machine.card
        return case_id in self.timed_cases and (not card or card.target.arch == self.target.arch)

    def speed_record(self, case_id: str) -> dict[str, float] | None:
        records = self.speed_records.get(self.machine.card_name, {})
        return records.get(case_id) if self.is_held_to_record(case_id) else None

    def stack(self) -> Stack:
        return self.machine.stack(self.backend, self.seed, self.search_seed)

    def obstacle(self) -> str | None:
        """Why no case should run at all."""
        card = self.machine.card
        if self.machine.fault:
            return f"the card does not work: {self.machine.fault}"
        if self.machine.unusable_driver and (self.claimed or self.require_device):
            return self.driver_warning()
        if not self.require_device:
            return None
        wanted = [self.targets[name] for name in self.named if name != PORTABLE]
        if card and (not wanted or any(target.arch == card.target.arch for target in wanted)):
            return None
        needed = " or ".join(f"{target.name} ({target.arch})" for target in wanted) or "a GPU"
        present = f"{card.target.description} ({card.target.arch})" if card else "no GPU"
        return f"{needed} is required, and this run has {present}"

    def driver_warning(self) -> str:
        return (
            f"this machine has an {self.machine.unusable_driver} driver, but torch sees no GPU: "
            "check torch's build and the visibility variables, or set TRITON_INTERPRET=1 to "
            "rehearse on the CPU"
        )

    def rerun_command(self, case_id: str, *extra: str, bound: dict[str, str] | None = None) -> str:
        """On the very card: that which `bound` names, or else this process's."""
        own = VISIBILITY_VARIABLES if self.machine.card else ()
        variables = {name: os.environ[name] for name in own if name in os.environ} | (bound or {})
        settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        return " ".join([*settings, self._rerun_command(case_id, *extra)])

    def _rerun_command(self, case_id: str, *extra: str) -> str:
        options = [f"--without={name}" for name in names(self.without)] + list(extra)
        common = [f"--backend={self.backend.name}"] if self.backend.name != DEFAULT_BACKEND else []
        common += [f"--seed={self.seed}"] if self.seed else []
        given = self.config.option.case_timeout, self.config.option.build_timeout
        limits = zip((CASE_TIMEOUT, BUILD_TIMEOUT), given, strict=True)
        options += [f"{limit}={seconds:g}" for limit, seconds in limits if seconds]
        options += [f"--regressions={path}" for path in self.config.option.regressions]
        if case_id.startswith("suite/memory/"):
            options += [f"--allocator-logs={path}" for path in self.config.option.allocator_logs]
        if case_id.startswith("suite/perf/") and self.config.option.baseline:
            options.append(f"--baseline={self.config.option.baseline}")
        if case_id.startswith(("suite/models/", "suite/perf/")):
            options += [f"--model={path}" for path in self.config.option.model]
            options += [f"{_flag(name)}={it}" for name, it in _serving(self.config.option).items()]
        if not self.qualifying:
            path, _, name = case_id.partition("::")
            here = self.config.invocation_params.dir
            case = f"{os.path.relpath(self.config.rootpath / path, here)}::{name}"
            marker = ["-m", " or ".join(self.named)] if self.named else []
            return shlex.join(["pytest", case, *marker, *common, *options])
        if target := self.config.option.qualify:
            common += [f"--target={target}"] + ([] if self.require_device else ["--rehearse"])
        common.append("--out=infercts-rerun")  # not over the result of the whole run
        return shlex.join(["infercts", "qualify", *common, "--", f"--case={case_id}", *options])


RUN = pytest.StashKey[Run]()


def orders_of(config: pytest.Config) -> dict[str, Any]:
    """What the controller has decided for this worker. Empty in any other process."""
    return dict(getattr(config, "workerinput", {}).get("infercts", {}))


def _collects_whole_suite(config: pytest.Config) -> bool:
    option, here = config.option, config.invocation_params.dir
    wholes = {config.rootpath.resolve(), (config.rootpath / "suite").resolve()}
    return any((here / arg).resolve() in wholes for arg in config.args) and not (
        option.ignore
        or option.ignore_glob
        or getattr(option, "lf", False)
        or getattr(option, "stepwise", False)
        or any(setting.startswith(("python_", "norecursedirs")) for setting in _overrides(config))
    )


def _overrides(config: pytest.Config) -> list[str]:
    return [setting.strip() for setting in config.option.override_ini or []]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _serving(option: Any) -> dict[str, Any]:
    given = {name: getattr(option, name) for name in _MODEL_OPTIONS}
    return {name: value for name, value in given.items() if value is not None}


def _speed_records(config: pytest.Config, machine: Machine) -> tuple[Records, set[str]]:
    option, baseline = config.option, config.option.baseline and config.option.baseline.expanduser()
    if option.only_measure or not (machine.card or baseline):
        return {}, set()
    records = read_records(config.rootpath, baseline, option.backend)
    if not machine.card:  # the cards are on other hosts
        return records, {case for of_card in records.values() for case in of_card}
    if baseline and machine.card_name not in records:
        cards = ", ".join(records)
        raise InputError(f"{baseline}: its times are of {cards}, and not of {machine.card_name}")
    return records, set(records.get(machine.card_name, ()))


def _models(option: Any) -> list[Shapes]:
    if (serving := _serving(option)) and not option.model:
        raise InputError(f"{_flag(min(serving))} says how a model is served, so it needs --model")
    models: dict[str, Shapes] = {}
    for path in option.model:
        model = read_model(path.expanduser(), **serving)
        if models.setdefault(model.name, model) != model:
            raise InputError(f"{path}: another --model is also named {model.name}")
    return list(models.values())


def _conditions(lists: list[str]) -> Conditions:
    known = {condition.value: condition for condition in Condition}
    words = [word.strip() for listed in lists for word in listed.split(",")]
    for word in words:
        if word not in known:
            raise InputError(unknown("serving condition", word, known))
    return frozenset(known[word] for word in words)


def _watchdog(case: float | None, build: float | None, machine: Machine) -> Watchdog:
    usual = _CASE_SECONDS_ON_GPU if machine.card else _CASE_SECONDS_ON_CPU
    case = _seconds(CASE_TIMEOUT, case) or usual
    return Watchdog(case, _seconds(BUILD_TIMEOUT, build) or case * _BUILD_TO_CASE)


def _seconds(option: str, seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds <= _MOST_SECONDS:
        raise InputError(f"{option} must be above 0 and at most {_MOST_SECONDS} seconds")
    return seconds


def _search_seed(option: Any, nightly: bool) -> int | None:
    if (given := getattr(option, "hypothesis_seed", None)) is None:
        return secrets.randbits(31) if nightly else None
    if not re.fullmatch(r"[0-9]{1,18}", given):
        raise InputError(f"--hypothesis-seed is {given!r}, and must be a whole number")
    return int(given)


def _json_text(example: str | None) -> str | None:
    try:
        json.loads("null" if example is None else example)
    except ValueError as problem:
        raise InputError(f"--example is not JSON: {problem}") from None
    return example
