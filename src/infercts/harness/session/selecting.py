"""Decides which cases run, and in what order. These hooks run in every process that collects."""

from collections.abc import Generator
from pathlib import Path

import pytest

from infercts.harness.session import pinning
from infercts.harness.session.asking import SUBJECTS
from infercts.harness.session.run import RUN, Run
from infercts.harness.workers.containment import PLAN, phase_of
from infercts.results import shards
from infercts.results.journal import Planned
from infercts.results.records import Case, Outcome

_MODEL_CASES = "suite/models/"
_COLLECTED = pytest.StashKey[list[pytest.Item]]()


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Folders from which a command runs no case, and which each worker would spend seconds on."""
    command, name = config.option.command, collection_path.name
    is_needless = name != "perf" if command == "bench" else command and name == "selftest"
    return True if is_needless and collection_path.parent == config.rootpath / "suite" else None


def pytest_itemcollected(item: pytest.Item) -> None:
    item.config.stash.setdefault(_COLLECTED, []).append(item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> Generator[None]:
    run = config.stash[RUN]
    own_targets = _put_on_lists(run, items)
    if config.option.pin_must_pass:
        is_pinned = {item.nodeid: not item.get_closest_marker("unpinned") for item in items}
        pinning.pin(session, {case: own for case, own in own_targets.items() if is_pinned[case]})
    listed = {
        case: [name for name in run.named if name in own or not own]
        for case, own in own_targets.items()
    }
    everything = list(items)

    yield  # -k, -m and other plugins

    place = {item: number for number, item in enumerate(config.stash.get(_COLLECTED, []))}
    chosen = [item for item in items if _is_wanted(run, item, bool(listed.get(item.nodeid)))]
    chosen.sort(key=lambda item: (phase_of(item), place.get(item, len(place)), item.nodeid))
    ids = {item.nodeid for item in chosen}
    unknown = sorted(set(config.option.case) - ids)
    digest = ""
    if shard := run.shard:
        places = shards.split(ids, shard.count, run.files.pinned, run.files.recorded_seconds)
        ids = {case for case in ids if places[case] == shard.number}
        digest = shards.split_digest(places)
    cases = [
        _planned(run, item, item.nodeid in ids, targets)
        for item in dict.fromkeys(everything + chosen)
        if (targets := listed.get(item.nodeid, []) if run.claimed else [])
        or item.nodeid in ids
        or item.nodeid.startswith(_MODEL_CASES)
    ]
    config.stash[PLAN] = Planned(cases, run.whole_suite and bool(run.claimed), digest, unknown)
    kept = [item for item in chosen if item.nodeid in ids and item.nodeid not in run.files.finished]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def _put_on_lists(run: Run, items: list[pytest.Item]) -> dict[str, list[str]]:
    """Gives portable cases every target's marker. Returns each must-pass case's own targets."""
    own_targets = {}
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if not markers & {"selftest", "advisory"}:
            own_targets[item.nodeid] = [name for name in run.targets if name in markers]
            for name in () if own_targets[item.nodeid] else run.targets:
                item.add_marker(name)
    return own_targets


def _is_wanted(run: Run, item: pytest.Item, is_listed: bool) -> bool:
    option = run.config.option
    if option.case and item.nodeid not in option.case:
        return False
    if option.command == "check":
        return is_listed or bool(option.case or item.get_closest_marker("advisory"))
    return is_listed or option.command != "qualify"


def _planned(run: Run, item: pytest.Item, is_selected: bool, targets: list[str]) -> Case:
    markers = {marker.name for marker in item.iter_markers()}
    is_selftest = "selftest" in markers
    model = operation = None
    if isinstance(item, pytest.Function) and item.nodeid.startswith(_MODEL_CASES):
        # Known even if the case is deselected, since the model needs it all the same.
        operation = getattr(item.callspec.params.get("operation"), "name", None)
        model = max((it.name for it in run.models if f"[{it.name}-" in item.name), key=len)
    return Case(
        id=item.nodeid,
        outcome=Outcome.NOT_RUN if is_selected else Outcome.DESELECTED,
        targets=targets,
        subject=None if is_selftest else next((it for it in SUBJECTS if it in markers), None),
        host_only="rig" not in getattr(item, "fixturenames", ()) and "silicon" not in markers,
        model=model,
        operation=operation,
    )
