"""`infercts qualify --each-device`: a run for each card, so that none can harm another."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import msgspec

from infercts.cli.card_memory import add_card_memory
from infercts.cli.launch import Ending, conclude, show
from infercts.cli.progress import Progress
from infercts.cli.resuming import job_in
from infercts.cli.suite_process import Job, SuiteProcess, catching_signals, python_running, run_all
from infercts.errors import InputError, OptionError
from infercts.results import card_memory, summary
from infercts.results.files import CARD_PREFIX
from infercts.results.folder import Folder, Keeper
from infercts.results.journal import Problem
from infercts.results.outliers import outliers
from infercts.results.records import Part, Result
from infercts.results.requirements import unmet_in_run
from infercts.results.text import card_of, circumstances, claim_line, one_line
from infercts.results.verdict import BAD_USAGE, FAILED, UNFINISHED

_MOST_DIFFERENCES = 10
_COUNT_SECONDS = 300
_COUNT = "from infercts.targets.detect import count_cards; print('\\n' + json.dumps(count_cards()))"


def visible_cards() -> tuple[list[dict[str, str]], str | None]:
    """The variables that bind a process to each card, and what is wrong with their count."""
    command = python_running(_COUNT)
    try:
        counted = subprocess.run(command, capture_output=True, timeout=_COUNT_SECONDS, check=False)
        cards, doubt = json.loads(counted.stdout.strip().rpartition(b"\n")[2])
    except subprocess.TimeoutExpired:
        return [], f"the cards could not be counted in {_COUNT_SECONDS} seconds"
    except ValueError:
        cause = counted.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return [], f"the cards could not be counted: {cause or 'the runtime crashed'}"
    return cards, doubt


def qualify_each(job: Job, out: Path, resume: bool) -> int:
    endings = run_on_each(job, out, resume, doing="Qualifying")
    return show(endings[""]) if "" in endings else _show_all(endings)


def run_on_each(job: Job, out: Path, resume: bool, doing: str) -> dict[str, Ending]:
    """By each card's folder. With no card there is one run, whose name is empty."""
    with catching_signals() as caught, Folder(out) as top, ExitStack() as folders:
        earlier_cards = len(list(out.glob(f"{CARD_PREFIX}[0-9]*"))) if resume else 0
        if not resume:
            top.shelve()
            Keeper(out, job.opening)  # until each card has a result of its own
        cards, doubt = visible_cards()
        if doubt and cards:
            job.opening.notices = [f"WARNING: {doubt}"]
        if earlier_cards and earlier_cards != len(cards):
            raise InputError(
                f"{out} holds a run on {earlier_cards} cards, and {len(cards)} are here"
            )
        if not resume:
            top.clear()
        elif cards and not earlier_cards:
            top.shelve()
        own = [folders.enter_context(Folder(out / f"{CARD_PREFIX}{n}")) for n in range(len(cards))]
        try:
            jobs = [
                job_in(folder, it, resume)
                for folder, it in zip(own, _jobs(job, cards), strict=True)
            ]
            processes = [SuiteProcess(it) for it in jobs or [job_in(top, job, resume)]]
            if doubt and not cards:
                processes[0].take([Problem(doubt)])
            if cards:
                print(f"{doing} {len(cards)} cards side by side, into {out}", flush=True)
            labels = [folder.path.name for folder in own] or [""]
            with Progress(dict(zip(processes, labels, strict=True))) as progress:
                run_all(processes, caught, progress.show)
            if refusal := next((it.refusal for it in processes if it.refusal is not None), None):
                raise OptionError(refusal)
        except OptionError:
            for folder in own:
                folder.put_back()
            folders.close()
            top.put_back()
            raise
        endings = dict(zip(labels, map(conclude, processes), strict=True))
        add_card_memory(dict(zip(processes, endings.values(), strict=True)), caught)
    if top.shelf:
        print(f"The earlier result is in {top.shelf}")
    return endings


def _jobs(job: Job, cards: list[dict[str, str]]) -> list[Job]:
    """Each has its share of the cores."""
    arguments, cores, jobs = list(job.arguments), sorted(os.sched_getaffinity(0)), []
    words = [*os.environ.get("PYTEST_ADDOPTS", "").split(), *arguments]
    if any(word.rpartition("=")[2] == "nightly" for word in words):
        # The same search on every card, or they could not be compared. The user's own comes later.
        arguments.insert(0, f"--hypothesis-seed={secrets.randbits(31)}")
    for number, variables in enumerate(cards):
        first, end = (len(cores) * share // len(cards) for share in (number, number + 1))
        opening = msgspec.structs.replace(job.opening, card=Part(number=number, count=len(cards)))
        own = cores[first : max(end, first + 1)]
        jobs.append(
            replace(job, opening=opening, arguments=arguments, variables=variables, cores=own)
        )
    return jobs


def _show_all(endings: dict[str, Ending]) -> int:
    results = {name: ending.result for name, ending in endings.items()}
    worst = min(results.values(), key=lambda result: result.rank)
    lines = summary.failures(worst)
    for name, ending in endings.items():
        lines += _about(name, ending.result) + ending.notes
    lines += [*circumstances(worst), one_line(f"Not tested: {'; '.join(worst.not_tested)}")]
    print(*lines, *_outliers(results), f"Verdict: {worst.headline}", sep="\n")
    return worst_status(endings)


def worst_status(endings: dict[str, Ending]) -> int:
    statuses = {ending.status for ending in endings.values()}
    return next((status for status in (BAD_USAGE, FAILED, UNFINISHED) if status in statuses), 0)


def _about(name: str, result: Result) -> list[str]:
    lines = list(result.reasons)
    for claim in result.claims:
        subjects = ", ".join(f"{name} {it.verdict.value}" for name, it in claim.subjects.items())
        lines += ["; ".join([claim_line(claim), *claim.reasons]), *[subjects] * bool(subjects)]
    lines += [f"required, and not met: {n}: {why}" for n, why in unmet_in_run(result).items()]
    lines += card_memory.lines(result.card_memory)
    return [one_line(f"{name}: {card_of(result)}"), *(f"  {one_line(line)}" for line in lines)]


def _outliers(results: dict[str, Result]) -> list[str]:
    lines = []
    for name, differences in outliers(results).items():
        lines.append(f"Odd one out: {name}")
        lines += [f"  {one_line(line)}" for line in differences[:_MOST_DIFFERENCES]]
        if (more := len(differences) - _MOST_DIFFERENCES) > 0:
            lines.append(f"  and {more} more")
    return lines or ["No card stands out from the others of its model."]
