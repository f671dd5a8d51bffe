"""Runs cases against a faulty copy of the package, in a process of their own, until one fails."""

import inspect
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

import hypothesis
import pytest
from msgspec import Struct

from suite.faults.fault import HERE, catalogues

SUITE = HERE.parent
ON_GPU = "--require-device"  # the option with which cases run on the card
USUAL_CHECK = "faults/usual_check.py"
_HANG_SECONDS, _LARGE_HANG_SECONDS = 60, 600  # of processor time, so that a busy host adds none
_MORE_TELLING = "It reads or writes", "That was"  # than the first line, since they name a cause
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["torch", "numpy", "pytest", "hypothesis", __name__])


class Catch(Struct, frozen=True):
    case: str
    symptom: str
    after_cases: int  # that one included
    after_seconds: float  # of processor time


class BrokenTrial(Exception):
    """No case ran, or pytest itself failed: the fault is neither caught nor missed."""


class _Watcher:
    """A pytest plugin that tells the parent of each case, which may be the process's last."""

    def __init__(self, tell, seed, large):
        self._tell, self._seed, self._large = tell, seed, large

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config):
        from infercts.harness.session.run import RUN

        # Neither shrinking nor diagnosis changes whether a case fails.
        generating = {"phases": [hypothesis.Phase.generate], "derandomize": False}
        hypothesis.settings.register_profile("faults", hypothesis.settings(), **generating)
        hypothesis.settings.load_profile("faults")
        setup = config.stash[RUN].setup
        setup.diagnoses, setup.interprets_large_cases = False, self._large

    def pytest_collection_finish(self, session):
        items = session.items
        random.Random(self._seed).shuffle(items)
        # Cases of host code are quick, and all that can catch some of a planner's faults.
        items.sort(key=lambda item: "rig" in item.fixturenames)
        self._tell(("started", time.process_time()))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        self._tell(("running", item.nodeid, time.process_time()))
        signal.setitimer(signal.ITIMER_PROF, _LARGE_HANG_SECONDS if self._large else _HANG_SECONDS)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._tell(("failed", _symptom(report.longreprtext), time.process_time()))
            os._exit(0)
        if report.passed and report.when == "call":
            self._tell(("passed",))


def _symptom(text):
    lines = [line for line in text.splitlines()[1:-1] if line.strip() and "Case(" not in line]
    lines = [line for line in lines if line.startswith(_MORE_TELLING)] or lines
    errors = [line.removeprefix("E").strip() for line in lines if line.startswith("E ")]
    return (errors or lines or ["failed"])[0].replace(f"{SUITE.parent}/", "")[:200]


def _enter(folder):
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    sys.dont_write_bytecode = True
    assert "infercts" not in sys.modules
    sys.path[:0] = [str(folder)] * bool(folder) + [str(SUITE.parent)]


def _run_cases(tell, folder, cases, options, seed, large):
    _enter(folder)
    if ON_GPU not in options:
        os.environ["TRITON_INTERPRET"] = "1"  # a fault may hang, or write anywhere
    if any(case.startswith(USUAL_CHECK) for case in cases):
        from infercts.harness.cases.interpreter import sanitizer

        sanitizer.install = lambda _: None
    arguments = ["-c", SUITE.parent / "pyproject.toml", f"--rootdir={SUITE.parent}", "-o"]
    arguments += ["pythonpath=", "--assert=plain", "--tb=short", "-p", "no:cacheprovider"]
    arguments += [f"--seed={seed}", *options, *(SUITE / case for case in cases)]
    status = pytest.main([*map(str, arguments)], plugins=[_Watcher(tell, seed, large)])
    tell(("ended", int(status)))


def _messages(work, *arguments):
    """All that `work` tells from its process, and how that ended."""
    receiver, sender = _PROCESSES.Pipe(duplex=False)
    process = _PROCESSES.Process(target=work, args=(sender.send, *arguments))
    process.start()
    sender.close()
    told = []
    try:
        while True:
            told.append(receiver.recv())
    except EOFError:
        process.join()
    return told, process.exitcode


def first_catch(folder, cases, *, seed, options=(), large=False):
    """None if every case passes. With no folder, the package is tried as it is."""
    told, exit_code = _messages(_run_cases, folder, cases, options, seed, large)
    running = [message for message in told if message[0] == "running"]
    if told[-1:] == [("ended", 0)] and ("passed",) in told:
        return None
    if not running or told[-1][0] == "ended":
        raise BrokenTrial(f"pytest ran nothing of {', '.join(cases)} to its end: {told[-1:]}")
    (_, started), (_, case, reached) = told[0], running[-1]
    if told[-1][0] == "failed":
        _, symptom, reached = told[-1]
    elif exit_code == -signal.SIGPROF:
        symptom, reached = "hangs", reached + (_LARGE_HANG_SECONDS if large else _HANG_SECONDS)
    else:
        symptom = f"the process died with status {exit_code}"
    return Catch(case, symptom, len(running), round(reached - started, 1))


class _Parsed(Exception):
    """The kernel has passed Triton's front end, where a mutant's types and shapes are checked."""


def _parse_kernels(tell, folder, subject, module):
    _enter(folder)
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", HIP_VISIBLE_DEVICES="-1")
    from msgspec.structs import replace
    from triton.compiler import ASTSource

    from infercts.compiling.capture import compiling_for
    from infercts.targets import target_named
    from suite.common.compiling import drive

    parse, target = ASTSource.make_ir, target_named("sm120")

    def parse_only(source, *arguments):
        own = sys.modules[source.fn.module]
        if module in own.__name__ + inspect.getsource(own):  # its own file, or one that it imports
            parse(source, *arguments)
        raise _Parsed

    with compiling_for(target) as capture, patch.object(ASTSource, "make_ir", parse_only):
        for changes in {}, *catalogues()[subject].other_paths:
            list(drive("builtin", replace(target, **changes), [subject]))
    tell([b.problem for b in capture.builds if b.problem and _Parsed.__name__ not in b.problem])


def compiles(folder, fault):
    subject = fault.subject
    told, _ = _messages(_parse_kernels, folder, subject, Path(fault.file).stem)
    if not told:
        raise BrokenTrial(f"the {subject} kernels could not be driven")
    return not told[0]
