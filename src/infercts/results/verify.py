"""Checks a result against its own files, and against a suite that the checker trusts."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from infercts.results import regressions
from infercts.results.files import CARD_PREFIX, JOURNAL, JUNIT, REPORT, SUMS
from infercts.results.must_pass import MustPass
from infercts.results.reading import read_sums
from infercts.results.records import FORMAT, Claim, Result, Suite
from infercts.results.verdict import judged
from infercts.targets import Target


def file_faults(result_file: Path, only: str | None = None) -> Iterator[str]:
    folder = result_file.parent
    if (sums := read_sums(folder)) is None:
        yield f"there is no {SUMS}" + ", since the run did not end" * (folder / JOURNAL).exists()
        return
    sums = {name: digest for name, digest in sums.items() if only in (None, name)}
    for name in [only] if only else (result_file.name, JUNIT, REPORT):
        if name not in sums:
            yield f"{SUMS} leaves out {name}"
    for name, digest in sums.items():
        try:
            if hashlib.sha256((folder / name).read_bytes()).hexdigest() != digest:
                yield f"{name} has changed since it was written"
        except OSError as problem:
            yield f"{name} cannot be read: {problem.strerror}"


def differing_parts(theirs: Mapping[str, str], ours: Mapping[str, str]) -> list[str]:
    """Regressions may be added, since they can only make a run stricter."""
    added = [part for part in theirs if not part.startswith(f"{regressions.FOLDER}/")]
    return sorted(part for part in {*ours, *added} if theirs.get(part) != ours.get(part))


def suite_faults(result: Result, ours: Suite) -> Iterator[str]:
    theirs = result.suite
    if not theirs.digests:
        yield "the result does not say what the suite's files were"
    elif parts := differing_parts(theirs.digests, ours.digests):
        yield f"it ran with a suite that differs from this one in {', '.join(parts)}"
        if (theirs.version, theirs.commit) != (ours.version, ours.commit):
            commit = f" at commit {theirs.commit}" if theirs.commit else ""
            yield f"it claims infercts {theirs.version}{commit}: verify with that installed"
    elif result.format != FORMAT:
        yield f"it has format {result.format}, which the suite that it names does not write"


def coverage_faults(result: Result, pin: MustPass, targets: Mapping[str, Target]) -> Iterator[str]:
    claims = result.shard.claims if result.shard else result.claims
    if not claims and result.is_green:
        yield "it claims no target"
    for claim in claims:
        name = claim.target
        if claim.arch != (targets[name].arch if name in targets else None):
            known = f"is {targets[name].arch}" if name in targets else "has no target file here"
            yield f"it takes {name} for {claim.arch}, but {name} {known}"
        if (claim.list_version, claim.list_digest) != (pin.version, pin.digest(name)):
            yield f"its must-pass list for {name} is not version {pin.version} as pinned here"
        # A result that admits to being a part can never qualify.
        elif result.whole_suite and (absent := pin.of(name) - _listed(result, claim)):
            yield f"it leaves out {len(absent)} must-pass cases of {name}, such as {min(absent)}"


def _listed(result: Result, claim: Claim) -> set[str]:
    return {case.id for case in result.cases if claim.target in case.targets}


def absent_cards(results: Mapping[Path, Result], root: Path) -> list[Path]:
    """The folders below `root` that an --each-device run wrote, and that are gone."""
    expected = {
        file.parent.with_name(f"{CARD_PREFIX}{number}")
        for file, result in results.items()
        if result.card and root not in (file, file.parent)
        for number in range(result.card.count)
    }
    present = {
        file.parent.with_name(f"{CARD_PREFIX}{result.card.number}")
        for file, result in results.items()
        if result.card
    }
    return sorted(expected - present)


def verdict_faults(result: Result) -> Iterator[str]:
    """A result of an older format keeps the verdict that its own release's rules gave it."""
    again = judged(result) if result.format == FORMAT else result
    if again.verdict is not result.verdict:
        yield f"it says {result.headline}, but its cases make it {again.headline}"
    elif (again.claims, again.waivers, again.cases) != (
        result.claims,
        result.waivers,
        result.cases,
    ):
        yield "its claims, counts or waived cases do not follow from its cases"
    elif again.coverage != result.coverage:
        yield "its coverage does not follow from its cases"
