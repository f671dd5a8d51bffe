"""`infercts compare`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from infercts.results.compare import Comparison, Kind, compare
from infercts.results.reading import read_results
from infercts.results.text import card_of, code_span, one_line

_MOST_LISTED = 50  # of one kind; a job's summary has a size limit


def compare_(
    old: Annotated[
        Path, typer.Argument(help="A result, its folder, a folder of those, or an archive.")
    ],
    new: Annotated[Path, typer.Argument(help="Likewise.")],
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
) -> None:
    """Show what changed between two runs, card by card.

    Exits 1 on a regression.
    """
    olds, news = (list(read_results(path).values()) for path in (old, new))
    comparisons = compare(olds, news)
    for comparison in comparisons:
        print(*lines_of(comparison, markdown), "", sep="\n")
    regressed = sum(comparison.is_regression for comparison in comparisons)
    print(f"Regression in {regressed} of {len(comparisons)}." if regressed else "No regression.")
    raise typer.Exit(1 if regressed else 0)


def lines_of(comparison: Comparison, markdown: bool) -> Iterator[str]:
    quote: Callable[[str], str] = code_span if markdown else one_line
    title, heading, bullet = ("## ", "\n### ", "- ") if markdown else ("", "", "  ")
    old, new = comparison.old, comparison.new
    either = new or old
    assert either
    verdicts = " to ".join(result.headline if result else "no result" for result in (old, new))
    yield f"{title}{quote(card_of(either))}, {quote(either.stack.backend)}: {verdicts}"
    if comparison.setting:
        yield f"{heading}What changed"
        for name, (was, now) in comparison.setting.items():
            yield f"{bullet}{quote(name)}: {quote(was)} to {quote(now)}"
    for kind in Kind:
        if not (changes := [change for change in comparison.changes if change.kind is kind]):
            continue
        yield f"{heading}{kind.heading} ({len(changes)})"
        shown = changes[:_MOST_LISTED] if markdown else changes
        for change in shown:
            yield bullet + ": ".join(
                quote(part) for part in (change.subject, change.detail) if part
            )
        if len(shown) < len(changes):
            yield f"{bullet}and {len(changes) - len(shown)} more"
