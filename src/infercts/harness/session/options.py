"""The plugin's options and markers."""

from argparse import SUPPRESS
from pathlib import Path

import pytest

from infercts.backends import DEFAULT_BACKEND
from infercts.harness.cases.watchdog import BUILD_TIMEOUT, CASE_TIMEOUT
from infercts.protocol import FAMILIES
from infercts.results.records import OTHER_SUBJECTS

MARKERS = {
    **{subject: family.description for subject, family in FAMILIES.items()},
    **OTHER_SUBJECTS,
    "silicon": "needs a GPU",
    "compile": "builds kernels for a target without running them",
    "perf": "measures speed",
    "endurance": "launches an operation tens of thousands of times",
    "drawn": "draws its sizes and features, so it builds kernels that few other cases use",
    "alone": "gets its card to itself, as `perf` cases do",
    "selftest": "tests the suite itself; on no must-pass list",
    "smoke": "the quick tier, which reaches every operation, feature and condition",
    "slow": "left out of the usual test command, and run in CI",
    "own": "a user's own case, from --cases",
    "recorded": "replays a real measurement",
    "advisory": "on no must-pass list, since not every machine can run it",
    "unpinned": "must pass, but depends on a file or a card that not every user has",
}
# Options by which a command tells the plugin what it is.
PRIVATE: tuple[str, ...] = "--command", "--finished", "--quick-without-gpu", "--example-of"
PRIVATE += "--runs", "--alone-after", "--ceilings", "--testrunuid"


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("infercts").addoption

    def repeatable(name: str, metavar: str, meaning: str, kind: type = str) -> None:
        add(name, action="append", default=[], type=kind, metavar=metavar, help=meaning)

    def seconds(name: str, meaning: str) -> None:
        add(name, type=float, metavar="SECONDS", help=meaning)

    add("--backend", default=DEFAULT_BACKEND, help="a backend's name, or module[:attribute]")
    add("--seed", type=int, default=0, help="seeds every case's inputs (default: 0)")
    add("--require-device", action="store_true", help="exit 10 unless the target's card is here")
    add("--waivers", type=Path, metavar="FILE", help="known failures to excuse")
    repeatable("--without", "CONDITION", "turn a serving condition off; such a run cannot qualify")
    repeatable("--case", "ID", "run only this case")
    add("--example", metavar="JSON", help="give a property only this input, as a failure printed")
    repeatable("--regressions", "PATH", "replay this saved failure too, or all in a folder", Path)
    repeatable("--allocator-logs", "DIR", "make a case of each llama.cpp fixture or log here", Path)
    repeatable("--cases", "FILE", "add the cases of this YAML file", Path)
    add("--reproducers", type=Path, metavar="DIR", help="save failing cases as scripts and tensors")
    repeatable("--model", "PATH", "add cases at the shapes of this config.json or GGUF", Path)
    add("--tp", type=int, metavar="N", help="cards that share the model (default: 1)")
    add("--kv-dtype", metavar="TYPE", help="of its cache: auto, bfloat16, float16 or fp8")
    add("--max-len", metavar="TOKENS", help="its longest context (default: the model's own)")
    add("--page-size", type=int, metavar="TOKENS", help="a page of its caches")
    seconds(CASE_TIMEOUT, "a case that takes longer has hung (default: 300; on the CPU, 1800)")
    seconds(BUILD_TIMEOUT, "the same for a build or a first call (default: 5 times that)")
    seconds("--time-budget", "how long each property explores (default: 60 in the nightly profile)")
    add("--baseline", type=Path, metavar="DIR", help="compare `perf` cases' times with this result")
    add("--pin-must-pass", action="store_true", help="rewrite the pinned must-pass lists")
    for private in "--command", "--target", "--shard", "--finished":
        add(private, help=SUPPRESS)
    # `infercts bench` has so many runs on one card. Their timed cases wait until a file exists,
    # and keep the card's measured limits in a folder.
    add("--runs", type=int, default=1, help=SUPPRESS)
    add("--alone-after", help=SUPPRESS)
    add("--ceilings", type=Path, help=SUPPRESS)
    repeatable("--example-of", "JSON", SUPPRESS)
    add("--quick-without-gpu", action="store_true", help=SUPPRESS)
