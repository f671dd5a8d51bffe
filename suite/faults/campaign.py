"""Tries faults against the suite and against the usual check, and checks the checks."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from msgspec import Struct

from infercts.protocol import FAMILIES
from suite.faults.trial import ON_GPU, USUAL_CHECK, BrokenTrial, Catch, compiles, first_catch

_TORCH = "--backend=torch"
_ALONE = "test_driver_memory"  # it reads the free memory of the whole card


class Trial(Struct, frozen=True, kw_only=True):
    name: str
    file: str
    catch: Catch | None
    usual_check_catches: bool | None  # None where it was not tried, as on an estimator


class Campaign:
    def __init__(self, seed, workers, notice, smoke=False):
        self._seed, self._pool, self._notice = seed, ThreadPoolExecutor(workers), notice
        self._catching, self._smoke = set(), smoke

    def stop(self):
        self._pool.shutdown(cancel_futures=True)

    def _each(self, work, items, runs_alone):
        shared = iter(list(self._pool.map(work, [x for x in items if not runs_alone(x)])))
        return [work(item) if runs_alone(item) else next(shared) for item in items]

    def try_named(self, faults):
        trials = self._each(self._try, faults, lambda x: x.on_gpu == _ALONE)
        for fault, trial in zip(faults, trials, strict=True):
            if trial is None:
                raise BrokenTrial(f"the fault {fault.name} does not compile")
        return trials

    def try_mutants(self, mutants, count):
        """The first `count` that compile, and how many others came before the last of them."""
        waiting, trials = iter(mutants), []
        while batch := list(islice(waiting, count - sum(x is not None for x in trials))):
            trials += self._pool.map(self._try, batch)
        return [trial for trial in trials if trial], trials.count(None)

    def _try(self, fault):
        with tempfile.TemporaryDirectory(prefix="infercts-fault-") as name:
            fault.plant(folder := Path(name))
            must_compile = fault.file.endswith("_kernel.py") and not fault.on_gpu
            if must_compile and not compiles(folder, fault):
                return None
            cases, marker, large = fault.cases, fault.marker or "not advisory", fault.large
            if self._smoke:
                own = [fault.subject] if fault.is_in_torch_backend else cases
                cases, marker, large = [*own, "common"], f"smoke and {fault.subject}", False
            options, where = ("-m", marker), (ON_GPU,) * bool(fault.on_gpu)
            if fault.on_gpu:
                options = "-m", fault.subject, "-k", fault.on_gpu, ON_GPU
            if fault.is_in_torch_backend:
                selection = marker if self._smoke else fault.subject
                options, where = ("-m", selection, _TORCH), (_TORCH,)
            catch = self._first_catch(folder, cases, options, large)
            if catch:
                self._catching.add((catch.case.removeprefix("suite/"), options, large))
            usual = None
            if fault.subject in FAMILIES and not self._smoke:
                options = "-m", fault.subject, *where
                usual = bool(self._first_catch(folder, [USUAL_CHECK], options))
                self._catching.add((USUAL_CHECK, options, False))
        trial = Trial(name=fault.name, file=fault.file, catch=catch, usual_check_catches=usual)
        self._notice(trial)
        return trial

    def _first_catch(self, folder, cases, options, large=False):
        return first_catch(folder, cases, seed=self._seed, options=options, large=large)

    def false_alarms(self):
        """Cases that have caught a fault and fail without one too, and so have shown nothing."""
        groups = {}
        for case, *settings in sorted(self._catching):
            groups.setdefault(tuple(settings), []).append(case)
        alarms = self._each(
            lambda x: self._first_catch(None, groups[x], *x), groups, lambda x: _ALONE in x[0]
        )
        return [alarm for alarm in alarms if alarm]
