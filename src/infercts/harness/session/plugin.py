"""The pytest plugin: it reads the options, and registers the parts that this process needs."""

import atexit
import dataclasses
import gc
import json
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from infercts.errors import InputError, OptionError
from infercts.harness.cases.machine import this_machine
from infercts.harness.cases.resources import cores
from infercts.harness.cases.rig import Rig
from infercts.harness.session import (
    events,
    interrupt_hooks,
    other_plugins,
    pinning,
    reports,
    selecting,
)
from infercts.harness.session.asking import check_markers
from infercts.harness.session.exiting import exit_at_once
from infercts.harness.session.options import MARKERS, add_options
from infercts.harness.session.recorder import Recorder
from infercts.harness.session.rerun import rerun_command
from infercts.harness.session.run import RUN, Run
from infercts.harness.workers import placement
from infercts.harness.workers.containment import Containment
from infercts.harness.workers.fleet import Fleet, plan_fleet, worker_input
from infercts.harness.workers.supervisor import Supervisor
from infercts.results.journal import Broke, Problem
from infercts.results.text import bounded
from infercts.targets import all_targets

_TURNED_OFF = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    config.stash[_TURNED_OFF] = other_plugins.turn_off(config)
    return (yield)


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except InputError as problem:
        if not isinstance(problem, OptionError):
            events.send(Problem(bounded(str(problem)), is_bad_input=True))
        raise pytest.UsageError(bounded(str(problem))) from None


def pytest_internalerror(excrepr: object) -> None:
    events.send(Broke(bounded(str(excrepr))))


@pytest.hookimpl(optionalhook=True, tryfirst=True)
@refusing_bad_input()
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int:
    if _run(config).obstacle():
        return 0
    gpus = placement.used_by(config.option.command, placement.visible_gpus())
    usual = max(1, placement.usual_workers(gpus) // config.option.runs)
    return min(usual, len(config.option.case) or usual)


def _run(config: pytest.Config) -> Run:
    if RUN not in config.stash:
        _register_markers(config)
        config.stash[RUN] = Run.from_options(config)
    return config.stash[RUN]


def _register_markers(config: pytest.Config) -> None:
    targets = all_targets()
    if taken := targets.keys() & {*MARKERS, "skip", "skipif", "xfail", "parametrize"}:
        raise InputError(f"a target file is named after the marker {taken.pop()!r}")
    lists = {name: f"must pass on {target.description}" for name, target in targets.items()}
    for name, meaning in (MARKERS | lists).items():
        config.addinivalue_line("markers", f"{name}: {' '.join(meaning.split())}")
    check_markers(config)


@pytest.hookimpl(tryfirst=True)
@refusing_bad_input()
def pytest_configure(config: pytest.Config) -> None:
    if config.option.help or config.option.version:
        return
    run, register = _run(config), config.pluginmanager.register
    gc.freeze()  # or each full collection would walk all of torch's objects
    if not (worker_input(config) or events.is_connected()):  # those end in `exit_at_once`
        config.add_cleanup(gc.unfreeze)  # Triton's bindings report what is still frozen as leaked
    register(selecting)
    register(reports)
    if given := worker_input(config):
        torch.set_num_threads(max(1, cores() // given["neighbours"]))
        register(Containment(run))
        atexit.register(exit_at_once)
        return
    if config.option.pin_must_pass:
        pinning.check_usage(run)
        return
    fleet, turned_off = _fleet(run), ", ".join(config.stash[_TURNED_OFF])
    notices = [f"Turned off, since they could change outcomes: {turned_off}"] * bool(turned_off)
    register(recorder := Recorder(config, fleet, notices), "infercts-recorder")
    register(interrupt_hooks)
    if not fleet.workers:
        register(Containment(run))
        return
    supervisor = Supervisor(
        config,
        fleet.workers,
        watchdog=run.watchdog,
        has_card=bool(run.machine.card),
        worker_input=run.for_workers(),
        complain=recorder.complain,
        rerun_command=partial(rerun_command, run),
    )
    register(supervisor)
    if config.option.maxworkerrestart is None:  # xdist would drop the rest after a few crashes
        config.option.maxworkerrestart = sys.maxsize


def _fleet(run: Run) -> Fleet:
    """Leaves xdist's options with exactly the workers that can start."""
    option = run.config.option
    if not getattr(option, "tx", None) or option.collectonly:
        return Fleet()
    if option.finished and option.dist == "each":
        raise OptionError("--resume cannot tell which card ran a case under --dist=each")
    is_here = set(option.tx) == {"popen"}
    fleet = Fleet() if is_here and run.obstacle() else plan_fleet(run.config)
    option.tx = [worker.spec for worker in fleet.workers]
    option.dist = "load" if option.dist == "no" else option.dist
    return fleet


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    """Thousands of cases last as long as the process, so the collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("silicon") and not this_machine().card:
        pytest.skip("needs a GPU")


@pytest.fixture
def rig(request: pytest.FixtureRequest) -> Rig:
    """The backend under test. A case without this fixture checks host code alone."""
    setup, case_id = request.config.stash[RUN].setup, request.node.nodeid
    if example := dict(map(json.loads, request.config.option.example_of)).get(case_id):
        setup = dataclasses.replace(setup, example=json.dumps(example))
    request.node.stash[reports.RIG] = made = Rig(setup, case_id)
    return made
