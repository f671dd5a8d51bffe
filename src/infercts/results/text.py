"""Wording that terminals, Markdown and the report share. A result's own text stays text."""

import re

from infercts.results.records import Claim, Result

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Control characters could repaint a terminal, or reorder a line."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def code_span(text: str) -> str:
    """Markdown's one place where nothing is markup, a link or a mention."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{one_line(text)}{padding}{fence}"


def card_of(result: Result) -> str:
    if not (device := result.stack.device):
        return "cpu"
    others = f" and {len(result.other_stacks)} more" if result.other_stacks else ""
    return " ".join(filter(None, (device.name, device.id))) + others


def claim_line(claim: Claim) -> str:
    line = f"{claim.target}: {claim.verdict.value}"
    if claim.must_pass:
        line += f", {claim.passed} of {claim.must_pass} must-pass cases passed"
    return line + (f", {claim.waived} waived" if claim.waived else "")
