"""`infercts qualify --each-device`: a run for each card, so that none can harm another."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from infercts.cli.kit import BAD_USAGE
from infercts.results.files import CARD_PREFIX, RESULT
from infercts.results.odd_ones import odd_ones
from infercts.results.reading import read_result
from infercts.results.records import Result, Verdict
from infercts.results.text import card_of, claim_line, one_line
from infercts.results.verdict import EXIT_CODES

_MOST_DIFFERENCES = 10


def qualify_each(
    cards: list[dict[str, str]], options: Sequence[str], pytest_args: Sequence[str], out: Path
) -> int:
    """`cards` has the variables that bind a process to each."""
    if any(argument.rpartition("=")[2] == "nightly" for argument in pytest_args):
        # The same search on every card, or they could not be compared. The user's own comes later.
        pytest_args = [f"--hypothesis-seed={secrets.randbits(31)}", *pytest_args]
    names = [f"{CARD_PREFIX}{number}" for number in range(len(cards))]
    command = [sys.executable, "-m", "infercts", "qualify", *options]
    commands = [[*command, f"--out={out / name}", "--", *pytest_args] for name in names]
    print(f"Qualifying {len(cards)} cards side by side, into {out}", flush=True)
    ended = dict(zip(names, _run_all(commands, cards), strict=True))
    results = {
        name: read_result(out / name / RESULT) for name in names if (out / name / RESULT).exists()
    }
    if not results and all(status == BAD_USAGE for status, _ in ended.values()):
        print(ended[names[0]][1], end="", file=sys.stderr)
        for name in names:
            with suppress(OSError):
                (out / name).rmdir()
        return BAD_USAGE
    for name, (status, said) in ended.items():
        lost = [f"{name}: no result; its run ended with status {status}", said]
        print(*(_about(name, results[name]) if name in results else lost), sep="\n")
    for needs in dict.fromkeys("; ".join(result.not_tested) for result in results.values()):
        print(one_line(f"Not tested: {needs}"))
    print(*_odd_ones(results), sep="\n")
    verdicts = [results[name].verdict if name in results else Verdict.INCOMPLETE for name in names]
    worst = min(verdicts, key=lambda verdict: verdict.rank)
    print(f"Verdict: {worst.value}")
    return EXIT_CODES[worst]


def _run_all(commands: list[list[str]], cards: list[dict[str, str]]) -> list[tuple[int, str]]:
    """Each one's exit status and output. Each has its share of the cores."""
    cores, children = sorted(os.sched_getaffinity(0)), list[subprocess.Popen[bytes]]()
    logs = [tempfile.TemporaryFile("w+", errors="replace") for _ in cards]  # noqa: SIM115

    def pass_on(number: int, _: object) -> None:
        for child in children:
            child.send_signal(number)

    usual = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    for number, (command, variables, log) in enumerate(zip(commands, cards, logs, strict=True)):
        # In a session of its own, so that Ctrl-C reaches it once.
        child = subprocess.Popen(
            command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
        )
        children.append(child)
        first, end = (len(cores) * share // len(cards) for share in (number, number + 1))
        os.sched_setaffinity(child.pid, cores[first : max(end, first + 1)])
    ended = []
    for child, log in zip(children, logs, strict=True):
        with log:
            child.wait()
            log.seek(0)
            ended.append((child.returncode, log.read()))
    for number, handler in usual.items():
        signal.signal(number, handler)
    return ended


def _about(name: str, result: Result) -> list[str]:
    claims = ("; ".join([claim_line(claim), *claim.reasons]) for claim in result.claims)
    return [one_line(f"{name}: {card_of(result)}"), *(f"  {one_line(line)}" for line in claims)]


def _odd_ones(results: dict[str, Result]) -> list[str]:
    lines = []
    for name, differences in odd_ones(results).items():
        lines.append(f"Odd one out: {name}")
        lines += [f"  {one_line(line)}" for line in differences[:_MOST_DIFFERENCES]]
        if (more := len(differences) - _MOST_DIFFERENCES) > 0:
            lines.append(f"  and {more} more")
    return lines or ["No card stands out from the others of its model."]
