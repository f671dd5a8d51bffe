"""What `infercts faults` runs. Its one argument is the command's options, as JSON."""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import msgspec

from infercts.results.verdict import BAD_USAGE, FAILED, UNFINISHED
from suite.faults import report
from suite.faults.campaign import Campaign
from suite.faults.fault import named_faults
from suite.faults.mutants import mutants
from suite.faults.trial import BrokenTrial

_SMOKE_MUST_CATCH = 0.9  # of the named faults


def chosen(only, named, count, seed, gpu=False):
    """The named faults, the mutants in their order, and how many of those to try."""
    faults = [fault for fault in named_faults() if bool(fault.on_gpu) == gpu]
    others, count = ([], 0) if gpu else (mutants(seed), count)
    if only:
        faults, others = (
            [x for x in listed if any(text in x.name for text in only)]
            for listed in (faults, others)
        )
        return faults, others, len(others)
    if named is not None:
        faults = random.Random(seed).sample(faults, min(named, len(faults)))
    return faults, others, count


def main(only, named, count, seed, workers, out, about, smoke, gpu):
    faults, others, count = chosen(only, named, count, seed, gpu)
    if not faults and not count:
        print("ERROR: no fault or mutant is selected", file=sys.stderr)
        return BAD_USAGE
    campaign = Campaign(
        seed, workers, lambda trial: print(report.line_of(trial), flush=True), smoke
    )
    try:
        trials = campaign.try_named(faults)
        mutated, not_compiled = campaign.try_mutants(others, count)
        alarms = campaign.false_alarms()
    except (BrokenTrial, KeyboardInterrupt) as problem:
        print(f"Unfinished: {problem or 'interrupted'}", file=sys.stderr)
        return UNFINISHED
    finally:
        campaign.stop()
    for alarm in alarms:
        print(f"Unfinished: {alarm.case} fails with no fault too: {alarm.symptom}")
    if alarms:
        return UNFINISHED
    print("", *report.closing(trials, mutated, not_compiled), sep="\n")
    if not gpu:
        waiting = sum(bool(fault.on_gpu) for fault in named_faults())
        print(f"Not tried: {waiting} faults that only a GPU shows, for which there is --gpu")
    if out:
        record = {"format": 1, **about, "seed": seed, "smoke": smoke, "not_compiled": not_compiled}
        record |= {"gpu": gpu, "named": trials, "mutants": mutated}
        Path(out).write_bytes(msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n")
    if smoke:
        caught = sum(bool(trial.catch) for trial in trials)
        return FAILED if caught < _SMOKE_MUST_CATCH * len(trials) else 0
    known = report.explanations()
    missed = [x for x in trials + mutated if not x.catch and x.name not in known]
    return FAILED if missed else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="infercts-") as scratch:
        os.environ.update(HYPOTHESIS_STORAGE_DIRECTORY=scratch, OMP_NUM_THREADS="1")
        sys.exit(main(**json.loads(sys.argv[1])))
