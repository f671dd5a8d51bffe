"""Sorts runs into the rows of the history: one for each card and job."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infercts.results.history.runs import ABSENT, CPU, Run, Runs
from infercts.results.records import Verdict

_ONE_NIGHT = timedelta(hours=18)  # within which the shards of one run start


@dataclass(frozen=True)
class Card:
    name: str
    runs: list[Run]  # the oldest first
    width: int  # the number of cases that are known

    def table(self, field: str, blank: float) -> NDArray[Any]:
        """A row for each run, and a column for each case."""
        table = np.full((len(self.runs), self.width), blank, getattr(self.runs[0], field).dtype)
        for row, run in zip(table, self.runs, strict=True):
            row[run.cases] = getattr(run, field)
        return table

    @cached_property
    def changes(self) -> dict[int, str]:
        """What differs in a run's stack from the one before, by the run's number."""
        started = [(n, run.stack) for n, run in enumerate(self.runs) if len(run.cases)]
        said = {
            number: "; ".join(
                f"{name.replace('_', ' ') if name.islower() else name} "
                f"{_short(name, old.get(name))} to {_short(name, new.get(name))}"
                for name in old | new
                if old.get(name) != new.get(name)
            )
            for (_, old), (number, new) in pairwise(started)
        }
        return {number: text for number, text in said.items() if text}


def _short(name: str, value: str | None) -> str:
    return value[: 8 if name == "backend_digest" else 60] if value else "none"


def cards_of(found: Runs) -> list[Card]:
    """A job that lands on another card of one model each night stays in one row."""
    by_job = defaultdict(list)
    for run in sorted(_with_their_cards(found.runs), key=lambda run: (run.started, run.name)):
        by_job[run.model, run.job].append(run)
    cards = []
    for (model, job), runs in sorted(by_job.items()):
        nightly = defaultdict(set)
        for run in runs:
            if not run.shard and not run.merged_shards:
                nightly[run.night].add(run.card)
        side_by_side = sum(len(own) > 1 for own in nightly.values()) > len(nightly) / 2
        rows = defaultdict(list)
        for run in runs:
            is_spread = run.shard or run.merged_shards
            rows[
                run.card if run.number is not None or (side_by_side and not is_spread) else ""
            ].append(run)
        for card, own in sorted(rows.items()):
            name = f"{model} {card[:12]}".strip() + f" ({job})"
            cards.append(Card(name, _whole_runs(own), len(found.ids)))
    return cards


def _with_their_cards(runs: list[Run]) -> Iterator[Run]:
    """A run that found no card, or died at once, belongs where that job runs on other nights."""
    on_cards = [run for run in runs if run.model != CPU]
    for run in runs:
        if run.model == CPU and not len(run.cases):
            alike = [it for it in on_cards if (it.job, it.number) == (run.job, run.number)]
            if len({it.model for it in alike}) == 1:
                nearest = min(alike, key=lambda it: abs(it.started - run.started))
                run = replace(
                    run, model=nearest.model, card=nearest.card * (run.number is not None)
                )
        yield run


def _whole_runs(runs: list[Run]) -> list[Run]:
    """Leaves out copies, and shards beside their merged result. Other shards are joined."""
    runs = [*{(run.started, str(run.shard), run.card, run.verdict): run for run in runs}.values()]
    whole, nights = [run for run in runs if not run.shard], list[list[Run]]()
    merged = [run for run in whole if run.merged_shards]
    for run in runs:
        if not run.shard or any(_is_part(run, it, it.merged_shards) for it in merged):
            continue
        last = nights[-1] if nights else []
        fits = last and last[0].shard and _is_part(run, last[0], last[0].shard.count)
        if fits and all(it.shard != run.shard for it in last):
            last.append(run)
        else:
            nights.append([run])
    return sorted([*whole, *map(_joined, nights)], key=lambda run: run.started)


def _is_part(run: Run, first: Run, count: int) -> bool:
    is_then = first.started <= run.started < first.started + _ONE_NIGHT
    return is_then and bool(run.shard and run.shard.count == count)


def _joined(shards: list[Run]) -> Run:
    """Only `infercts merge` gives a verdict, but a shard that failed or is missing shows."""
    first, verdicts = shards[0], [run.verdict for run in shards if run.verdict]
    assert first.shard
    verdicts += [Verdict.INCOMPLETE] * (len(shards) < first.shard.count)
    arrays = {
        name: np.concatenate([getattr(run, name)[run.states != ABSENT] for run in shards])
        for name in ("cases", "states", "margins", "times")
    }
    name = f"{first.name}, {len(shards)} of {first.shard.count} shards, not merged"
    verdict = min(verdicts, key=lambda it: it.rank, default=None)
    return replace(first, name=name, verdict=verdict, **arrays)  # type: ignore[arg-type]
