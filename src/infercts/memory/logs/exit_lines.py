"""The lines in which the kernel, a shell or a supervisor says how a server ended."""

import re
from typing import Literal

from infercts.memory.logs.processes import Process, Processes
from infercts.memory.logs.records import Failure
from infercts.memory.logs.rules import Rules
from infercts.memory.units import mib

RULES = Rules()
_LLAMA = re.compile(r"llama|^(?:server|main)$")
_SIGKILL_STATUSES = ("137", "-9", "9")


def _killed(process: Process, is_certain: bool) -> None:
    if is_certain or not process.now.is_stopping:
        cause: Literal["oom kill", "sigkill"] = "oom kill" if is_certain else "sigkill"
        process.now.end_with(Failure("process", "CPU", "target", cause=cause))


@RULES.on(
    "Killed process|Kill process|oom-kill:|to process",
    r"(?:Kill(?:ed)? process (\d+) \((.{1,40}?)\)(?:.*anon-rss:(\d{1,12})kB)?"
    r"(?:.*shmem-rss:(\d{1,12})kB)?|oom-kill:.*task=([^,]+),pid=(\d+)"
    r'|sending SIG\w+ to process (\d+) (?:uid \d+ )?"(.{1,40}?)")',
)
def _kernel_killed(processes: Processes, *groups: str | None) -> None:
    """The last form is earlyoom's, which acts before the kernel must."""
    pid, name = groups[0] or groups[5] or groups[6], groups[1] or groups[4] or groups[7]
    is_known = (pid, "") in processes.by_source
    processes.other_was_killed = not is_known and not _LLAMA.search(name or "")
    if processes.other_was_killed:
        return
    held = mib(1024 * sum(int(size or 0) for size in groups[2:4])) or None
    failure = Failure("process", "CPU", "target", cause="oom kill", limit_mib=held)
    if processes.children and not is_known:
        processes.unclaimed_kill = failure
    else:
        processes.meant_by(pid).now.end_with(failure)


@RULES.on(
    "oom-kill|OOM killer|OOMKilled|oom_kill|oomd|Out Of Memory|OUT_OF_MEMORY|memory pressure",
    r"(?<!\S)(\S+): (?:Failed with result 'oom-kill'"
    r"|A process of this unit has been killed by the OOM"
    r"|systemd-oomd killed)|Killed (\S+) due to memory|OOMKilled(?!\W+false)"
    r"|Detected \d+ oom.kill event|task \d+: Out Of Memory",
)
def _supervisor_saw_oom(processes: Processes, *units: str | None) -> None:
    is_ours = not processes.other_was_killed or any(_LLAMA.search(unit or "") for unit in units)
    has_told = any(
        child.now.load.failed and child.now.load.failed.cause == "oom kill"
        for child in processes.children.values()
    )
    if is_ours and not processes.unclaimed_kill and not has_told:
        _killed(processes.meant_by(), is_certain=True)


@RULES.on(
    "Stopping|topping model|force-killing|timed out. Killing",
    r"(?:stopping|force-killing) model instance name=(\S+)|: Stopping .*(?i:llama)"
    r"|Gracefully [Ss]topping|timed out\. Killing",
)
def _asked_to_stop(processes: Processes, child: str | None) -> None:
    if process := processes.children.get(child) if child else processes.meant_by():
        process.now.is_stopping = True


@RULES.on("exited with status", r"instance name=(.+) exited with status (-?\d+)")
def _child_exited(processes: Processes, name: str, status: str) -> None:
    child = processes.children.get(name) or processes.meant_by()
    if processes.unclaimed_kill and status != "0":
        child.now.end_with(processes.unclaimed_kill)
        processes.unclaimed_kill = None
    elif status == "1" and child.now.is_serving and not child.now.is_stopping:
        child.now.fail("it died with no message, as when the kernel kills it for lack of RAM")
    _exited(child, status)
    child.now.is_stopping = True


@RULES.on(
    "Killed|killed|SIGKILL",
    r"^(?:\S+ \| |\[\d+\][+-]? |.*\]: |\S+Z |.*\.\.)?(?:\S+: (?:line )?\d+: \d* ?)?"
    r"Killed(?:: 9)?(?:$| .*llama| [.\"$/])"
    r"|^(?:zsh:|\[\d+\] (?:\+ )?\d+) killed |terminated by signal SIGKILL"
    r"|(?:has terminated:|ExitError >>) signal: killed",
)
def _shell_saw_kill(processes: Processes) -> None:
    _killed(processes.meant_by(), is_certain=False)


@RULES.on(
    "egmentation fault|Abort|abort |core dumped|Bus error|bus error|Illegal instr|segfault|SIG",
    r"(?:^|: |\| |\d |\][+-]? )((?i:segmentation fault|bus error|illegal instruction)"
    r"|Abort(?:ed| trap)\b|abort(?= \S*llama))"
    r"|llama\S*: (segfault) at|\b(SIG(?:SEGV|ABRT|BUS|ILL))\b",
)
def _shell_saw_crash(processes: Processes, *messages: str | None) -> None:
    if not (now := processes.meant_by().now).is_stopping:
        now.fail(next(filter(None, messages)))


@RULES.on(
    "exited|exit status|xit code|Exit Code",
    r"(?:(?<!\S)(\S+) exited with code|(?<!\S)(\S+): Main process exited, code=\w+, status="
    r"|\b(?i:exit (?:status|code)):?) ?(-?\d+|0x\w+)",
)
def _service_exited(processes: Processes, service: str, unit: str | None, status: str) -> None:
    is_other = unit and processes.other_was_killed and not _LLAMA.search(unit)
    is_telling = bool(processes.by_source) or status in _SIGKILL_STATUSES
    if is_telling and not is_other and (service is None or _is_server(processes, service)):
        _exited(processes.meant_by(service), status)


def _is_server(processes: Processes, service: str) -> bool:
    """Where lines bear their service's name, another service's exit is none of ours."""
    return (service, "") in processes.by_source or set(processes.by_source) <= {("", "")}


def _exited(process: Process, status: str) -> None:
    if status in _SIGKILL_STATUSES:
        _killed(process, is_certain=False)
    elif status not in ("0", "2", "15", "130", "143") and not process.now.is_stopping:
        process.now.fail(f"it exited with status {status}")
