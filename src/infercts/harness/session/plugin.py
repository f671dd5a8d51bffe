"""The pytest plugin: options, markers, selection, and what each case's report carries.

These hooks run in every process. `recorder` gathers the reports, in the controller alone.
"""

import gc
import math
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import hypothesis
import msgspec
import pytest
import torch
from hypothesis.errors import InvalidArgument

from infercts.errors import InputError
from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.machine import cores, this_machine
from infercts.harness.cases.rig import CaseFailure, Rig
from infercts.harness.session import pinning
from infercts.harness.session.options import MARKERS, add_options
from infercts.harness.session.recorder import Recorder
from infercts.harness.session.run import MUST_PASS, RUN, Run, orders_of
from infercts.harness.workers import placement
from infercts.harness.workers.containment import Containment
from infercts.harness.workers.fleet import Fleet, muster
from infercts.harness.workers.supervisor import Supervisor
from infercts.results.records import Evidence

_RIG = pytest.StashKey[Rig]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int:
    return 0 if _run(config).obstacle() else placement.usual_workers(placement.visible_gpus())


def _run(config: pytest.Config) -> Run:
    if RUN not in config.stash:
        try:
            config.stash[RUN] = Run.from_options(config)
        except InputError as problem:
            raise pytest.UsageError(str(problem)) from None
    return config.stash[RUN]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if config.option.help or config.option.version:
        return
    run = _run(config)
    gc.freeze()  # or each full collection would walk all of torch's objects
    config.add_cleanup(gc.unfreeze)  # Triton's bindings report what is still frozen as leaked
    if profile := getattr(config.option, "hypothesis_profile", None):
        try:
            hypothesis.settings.get_profile(profile)
        except InvalidArgument as problem:
            raise pytest.UsageError(f"--hypothesis-profile: {problem}") from None
    if taken := run.targets.keys() & {*MARKERS, "skip", "skipif", "xfail", "parametrize"}:
        raise pytest.UsageError(f"a target file is named after the marker {taken.pop()!r}")
    lists = {name: f"must pass on {target.description}" for name, target in run.targets.items()}
    for name, meaning in (MARKERS | lists).items():
        config.addinivalue_line("markers", f"{name}: {' '.join(meaning.split())}")
    if orders := orders_of(config):
        torch.set_num_threads(max(1, cores() // orders["neighbours"]))
        config.pluginmanager.register(Containment(run))
        return
    # A bad -m or -k is refused here. In an xdist worker it would be an internal error.
    config.pluginmanager.get_plugin("mark").pytest_collection_modifyitems([], config)  # type: ignore[union-attr]
    if config.option.pin_must_pass:
        pinning.check_usage(run)
        return
    try:
        fleet = _fleet(run)
        config.pluginmanager.register(recorder := Recorder(config, fleet), "infercts-recorder")
    except InputError as problem:
        raise pytest.UsageError(str(problem)) from None
    if not fleet.posts:
        config.pluginmanager.register(Containment(run))
        return
    config.pluginmanager.register(Supervisor(run, fleet.posts, recorder.complain))
    if config.option.maxworkerrestart is None:  # xdist would drop the rest after a few crashes
        config.option.maxworkerrestart = sys.maxsize


def _fleet(run: Run) -> Fleet:
    """Leaves xdist's options with exactly the workers that can start."""
    option = run.config.option
    if not getattr(option, "tx", None) or option.collectonly:
        return Fleet()
    is_here = set(option.tx) == {"popen"}
    fleet = Fleet() if is_here and run.obstacle() else muster(run.config)
    option.tx = [post.spec for post in fleet.posts]
    option.dist = "load" if option.dist == "no" else option.dist
    return fleet


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """A qualification runs no self-test, and every worker would take seconds to import them."""
    is_needless = collection_path == config.rootpath / "suite" / "selftest"
    return True if is_needless and config.stash[RUN].qualifying else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> None:
    """Puts portable cases on every list, and notes the lists before anything is deselected."""
    run, must_pass, to_pin = config.stash[RUN], {}, {}
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if markers & {"selftest", "advisory"}:
            continue
        own = [name for name in run.targets if name in markers]
        if "unpinned" not in markers:
            to_pin[item.nodeid] = own
        if not own:
            for name in run.targets:
                item.add_marker(name)
        if lists := [name for name in run.claimed if name in own or not own]:
            must_pass[item.nodeid] = lists
    config.stash[MUST_PASS] = must_pass
    if config.option.pin_must_pass:
        pinning.pin(session, to_pin)

    def is_wanted(item: pytest.Item) -> bool:
        named = not config.option.case or item.nodeid in config.option.case
        return named and (not run.qualifying or item.nodeid in must_pass)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = sorted(filter(is_wanted, items), key=_stage)


def _stage(item: pytest.Item) -> int:
    """Builds are slow, so they start first. Each `perf` case waits for all others on its card."""
    return bool(item.get_closest_marker("perf")) - bool(item.get_closest_marker("compile"))


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("silicon") and not this_machine().card:
        pytest.skip("needs a GPU")


@pytest.fixture
def rig(request: pytest.FixtureRequest) -> Rig:
    """The backend under test. A case without this fixture checks host code alone."""
    request.node.stash[_RIG] = made = Rig(request.config.stash[RUN].setup, request.node.nodeid)
    return made


def _facts(item: pytest.Item, rig: Rig | None) -> dict[str, Any]:
    """Fields of the case's record, in types that can pass from a worker to the controller."""
    card = item.config.stash[RUN].machine.card
    evidence = rig.evidence if rig else Evidence.CPU
    if item.get_closest_marker("recorded"):
        evidence = Evidence.RECORDED
    # A case with no rig gives its figures to pytest's `record_property`.
    figures = {name: x for name, x in item.user_properties if isinstance(x, int | float)}
    facts: dict[str, Any] = {"evidence": evidence}
    if card and evidence is Evidence.SILICON:
        facts["arch"] = card.target.arch
    if rig:
        figures.update(rig.figures)
        facts |= {"operation": rig.operation, "bound_used": rig.bound_used, "builds": rig.builds}
        facts |= {"skipped_as": rig.skipped_as, "kernels": sorted(rig.kernels)}
    # JSON has no NaN, and one would cost the whole result.
    facts["figures"] = {name: float(x) for name, x in figures.items() if math.isfinite(x)}
    return dict(msgspec.to_builtins(facts))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[Any]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    run, rig = item.config.stash[RUN], item.stash.get(_RIG, None)
    facts = _facts(item, rig)
    if report.failed and not item.get_closest_marker("selftest"):
        facts["rerun"] = run.rerun_command(item.nodeid, *(rig.rerun_options if rig else []))
        facts["example"] = msgspec.to_builtins(rig and rig.example)
        explained = call.excinfo and call.excinfo.errisinstance((CaseFailure, Mismatch))
        what = call.excinfo.value if call.excinfo and explained else report.longrepr
        report.longrepr = f"{item.nodeid}\n{what}\nRerun: {facts['rerun']}"
    report.infercts = facts  # type: ignore[attr-defined]
    return report
