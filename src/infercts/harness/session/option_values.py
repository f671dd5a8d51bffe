"""Checks the plugin's options, and reads the files that they name."""

import json
import re
import secrets
from pathlib import Path
from typing import Any

import hypothesis
import msgspec
import pytest
from hypothesis.errors import InvalidArgument

from infercts.errors import InputError, OptionError, unknown
from infercts.harness.cases.machine import Machine
from infercts.harness.cases.reproducers.saving import Reproducers
from infercts.harness.cases.watchdog import BUILD_TIMEOUT, CASE_TIMEOUT, Watchdog
from infercts.models import Shapes, read_model
from infercts.protocol.conditions import Condition, Conditions
from infercts.results.must_pass import read_pin
from infercts.results.own_cases import OwnCase, read_own_cases
from infercts.results.regressions import Regression, read_regressions
from infercts.results.shards import recorded_seconds
from infercts.results.speed import Records, read_records

_CASE_SECONDS_ON_GPU, _CASE_SECONDS_ON_CPU = 300, 1800
_BUILD_TO_CASE = 5
_NIGHTLY_SECONDS = 60
_MOST_SECONDS = 10**7
_MODEL_OPTIONS = "tp", "kv_dtype", "max_len", "page_size"


class Files(msgspec.Struct):
    """What the controller reads, and sends to its workers, whose hosts may lack the files."""

    regressions: dict[str, Regression]
    models: list[Shapes]
    own_cases: list[OwnCase]
    speed_records: Records
    timed_cases: set[str]  # those that have a record, and so must pass
    finished: set[str]  # before this run was resumed
    # For splitting the run into shards.
    pinned: set[str]
    recorded_seconds: dict[str, float]


def read_files(config: pytest.Config, machine: Machine) -> Files:
    option, root = config.option, config.rootpath
    records, timed = _speed_records(config, machine)
    pin = read_pin(root) if option.shard else None
    return Files(
        regressions=read_regressions(root, [path.expanduser() for path in option.regressions]),
        models=_models(option),
        own_cases=read_own_cases(path.expanduser() for path in option.cases),
        speed_records=records,
        timed_cases=timed,
        finished=set(json.loads(Path(option.finished).read_bytes()) if option.finished else ()),
        pinned=set(pin.portable).union(*pin.targets.values()) if pin else set(),
        recorded_seconds=recorded_seconds(root, time_budget(option)) if pin else {},
    )


def _serving(option: Any) -> dict[str, Any]:
    given = {name: getattr(option, name) for name in _MODEL_OPTIONS}
    return {name: value for name, value in given.items() if value is not None}


def serving_options(option: Any) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in _serving(option).items()]


def _speed_records(config: pytest.Config, machine: Machine) -> tuple[Records, set[str]]:
    option, baseline = config.option, config.option.baseline and config.option.baseline.expanduser()
    if option.command == "bench" or not (machine.card or baseline):
        return {}, set()
    records = read_records(config.rootpath, baseline, option.backend)
    if not machine.card:  # the cards are on other hosts
        return records, {case for of_card in records.values() for case in of_card}
    if baseline and machine.card_name not in records:
        cards = ", ".join(records)
        raise InputError(f"{baseline}: its times are of {cards}, and not of {machine.card_name}")
    return records, set(records.get(machine.card_name, ()))


def _models(option: Any) -> list[Shapes]:
    if (given := serving_options(option)) and not option.model:
        name = given[0].partition("=")[0]
        raise OptionError(f"{name} says how a model is served, so it needs --model")
    models: dict[str, Shapes] = {}
    for path in option.model:
        model = read_model(path.expanduser(), **_serving(option))
        if models.setdefault(model.name, model) != model:
            raise InputError(f"{path}: another --model is also named {model.name}")
    return list(models.values())


def conditions_off(option: Any) -> Conditions:
    known = {condition.value: condition for condition in Condition}
    words = [word.strip() for listed in option.without for word in listed.split(",")]
    for word in words:
        if word not in known:
            raise OptionError(unknown("serving condition", word, known))
    return frozenset(known[word] for word in words)


def watchdog(option: Any, machine: Machine) -> Watchdog:
    usual = _CASE_SECONDS_ON_GPU if machine.card else _CASE_SECONDS_ON_CPU
    case = _seconds(CASE_TIMEOUT, option.case_timeout) or usual
    return Watchdog(case, _seconds(BUILD_TIMEOUT, option.build_timeout) or case * _BUILD_TO_CASE)


def _seconds(option: str, seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds <= _MOST_SECONDS:
        raise OptionError(f"{option} must be above 0 and at most {_MOST_SECONDS} seconds")
    return seconds


def _is_nightly(option: Any) -> bool:
    if profile := getattr(option, "hypothesis_profile", None):
        try:
            hypothesis.settings.get_profile(profile)
        except InvalidArgument as problem:
            raise OptionError(f"--hypothesis-profile: {problem}") from None
    return profile == "nightly"


def time_budget(option: Any) -> float | None:
    usual = _NIGHTLY_SECONDS if _is_nightly(option) else None
    return _seconds("--time-budget", option.time_budget) or usual


def search_seed(option: Any) -> int | None:
    if (given := getattr(option, "hypothesis_seed", None)) is None:
        return secrets.randbits(31) if _is_nightly(option) else None
    if not re.fullmatch(r"[0-9]{1,18}", given):
        raise OptionError(f"--hypothesis-seed is {given!r}, and must be a whole number")
    return int(given)


def example(option: Any) -> str | None:
    text: str | None = option.example
    try:
        json.loads("null" if text is None else text)
    except ValueError as problem:
        raise OptionError(f"--example is not JSON: {problem}") from None
    return text


def reproducers(config: pytest.Config) -> Reproducers | None:
    """For one named case, the files are written before each call, which may be its last."""
    if not (given := config.option.reproducers):
        return None
    if (folder := given.expanduser()).exists() and not folder.is_dir():
        raise OptionError(f"--reproducers {given} is not a folder")
    return Reproducers(folder, writes_ahead=len(config.option.case) == 1)
