"""Turns -n and --tx into workers, each on one card of a host that has this very suite."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import execnet
import msgspec
import pytest
from xdist import workermanage

from infercts.errors import OptionError
from infercts.harness.workers import placement
from infercts.harness.workers.placement import Gpu, Host, Placement
from infercts.provenance import KIT, suite_identity
from infercts.results import regressions
from infercts.results.privacy import host_label

_ANSWER_SECONDS = 300
WRITE_NOTHING = """
import os, sys, tempfile
sys.dont_write_bytecode = True
os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = f"{tempfile.gettempdir()}/infercts-{os.getuid()}"
"""
_GREETING = """
try:
    from infercts.harness.workers.placement import describe_this_host
    channel.send(describe_this_host())
except ImportError as problem:
    channel.send(f"{problem}: install infercts there, or name its Python with //python=PATH")
"""


@dataclass(frozen=True)
class Worker:
    """Where one worker runs."""

    spec: str
    host: str | None  # None for this machine
    gpu: Gpu | None
    kit: str

    @property
    def label(self) -> str | None:
        return self.host and host_label(self.host)

    @property
    def place(self) -> str:
        """Workers with the same place share a card."""
        card = f"card {self.gpu.id}" if self.gpu else None
        return ", ".join(filter(None, (self.label, card))) or "this machine"


@dataclass
class Fleet:
    workers: list[Worker] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # hosts that were asked for, and are lost


def worker_input(config: pytest.Config) -> dict[str, Any]:
    """What the controller has decided for this worker. Empty in any other process."""
    return dict(getattr(config, "workerinput", {}).get("infercts", {}))


def host_of(spec: execnet.XSpec) -> str | None:
    """Without the options and the user's name that ssh may be given."""
    return spec.ssh.split()[-1].rpartition("@")[2] if spec.ssh else None


def plan_fleet(config: pytest.Config) -> Fleet:
    fleet, placed, turned_away = Fleet(), Placement(), 0
    specs = workermanage.parse_tx_spec_config(config)
    hosts = _survey(list(dict.fromkeys(specs)))
    for spec in specs:
        host, name = hosts[spec], host_of(execnet.XSpec(spec))
        label = host_label(name) if name else "this machine"
        if isinstance(host, str):
            fleet.problems.append(f"no worker can start on {label}: {host}")
            continue
        if host.digests and (parts := _differing(host.digests, suite_identity(KIT).digests)):
            fleet.problems.append(f"the suite on {label} differs from this one in {parts}")
            continue
        gpus = placement.used_by(config.option.command, host.gpus)
        gpu = placed.place(name or "", gpus) if gpus else None
        if gpu or not host.gpus:
            fleet.workers.append(Worker(spec, name, gpu, host.kit))
        else:
            turned_away += 1
        fleet.notices += [
            f"{other.model} is left out, being another model; --each-device qualifies it too"
            for other in host.gpus
            if other not in placement.alike(host.gpus)
        ]
    if turned_away:
        fleet.notices.append(
            f"{turned_away} fewer workers start, since the cards have no room for more"
        )
    fleet.notices = list(dict.fromkeys(fleet.notices))
    return fleet


def _differing(theirs: dict[str, str], ours: dict[str, str]) -> str:
    """Saved failures do not count, since workers get them from the controller."""
    parts = (part for part in theirs | ours if not part.startswith(regressions.FOLDER))
    return ", ".join(sorted(part for part in parts if theirs.get(part) != ours.get(part)))


def _survey(specs: list[str]) -> dict[str, Host | str]:
    """What each would find, or why it cannot start. All are asked before any is waited for."""
    group, channels = execnet.Group(), {}
    hosts: dict[str, Host | str] = {}
    try:
        for spec in map(_checked, specs):
            if str(spec) == "popen":
                hosts["popen"] = Host(placement.visible_gpus())
                continue
            try:
                channels[str(spec)] = group.makegateway(spec).remote_exec(WRITE_NOTHING + _GREETING)
            except (OSError, EOFError, execnet.HostNotFound, execnet.RemoteError):
                hosts[str(spec)] = "it cannot be reached, or lacks that Python or that folder"
        for name, channel in channels.items():
            hosts[name] = _answer(channel)
    finally:
        group.terminate(timeout=3)
    return hosts


def _checked(text: str) -> execnet.XSpec:
    try:
        spec = execnet.XSpec(text)
    except (ValueError, AttributeError, IndexError):
        raise OptionError(f"--tx {text} is not KEY=VALUE//KEY=VALUE, with each key once") from None
    if spec.via or not (spec.popen or (isinstance(spec.ssh, str) and spec.ssh.strip())):
        raise OptionError(f"--tx {text}: a worker is popen or ssh=HOST; no other can be replaced")
    return spec


def _answer(channel: execnet.Channel) -> Host | str:
    try:
        answer = channel.receive(_ANSWER_SECONDS)
        return answer if isinstance(answer, str) else msgspec.json.decode(answer, type=Host)
    except (OSError, EOFError, execnet.RemoteError, msgspec.DecodeError) as problem:
        return (str(problem).strip() or type(problem).__name__).splitlines()[-1]


def arguments_for(config: pytest.Config, kit: str) -> list[str]:
    """This run's command line, for a worker whose suite lies at `kit`."""
    root, here = config.rootpath, config.invocation_params.dir

    def moved(argument: str) -> str:
        path, colons, name = argument.partition("::")
        if argument in config.args and (whole := (here / path).resolve()).is_relative_to(root):
            return f"{Path(kit, whole.relative_to(root))}{colons}{name}"
        return argument.replace(f"{root}{os.sep}", f"{kit}{os.sep}")

    given = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *config.invocation_params.args]
    implied = [] if config.args_source is pytest.Config.ArgsSource.ARGS else config.args
    location = ["-c", f"{kit}/pyproject.toml", f"--rootdir={kit}"]
    return [*(moved(str(argument)) for argument in (*given, *implied)), *location]


def send_no_files(manager: Any, arguments: Any) -> None:
    """xdist would copy pytest to each host, and refuse any path that it has not copied."""
    manager.roots = []
    workermanage.make_reltoroot = lambda roots, args: arguments()
