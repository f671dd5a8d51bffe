"""Wording that terminals, Markdown and the report share. A result's own text stays text."""

import re

from infercts.results.records import Claim, Result, Standing

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Control characters could repaint a terminal, or reorder a line."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def bounded(text: str, most: int = 16_000) -> str:
    """Its start and its end, as valid Unicode. A file name that is not UTF-8 is not."""
    if len(text) > most:
        left_out = f"\n[... {len(text) - most} characters left out ...]\n"
        text = text[: most // 2] + left_out + text[-most // 2 :]
    return text.encode(errors="backslashreplace").decode()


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


def counts(standing: Standing) -> str:
    """Host-only cases touch neither card nor backend, so they are counted apart."""
    parts = []
    if tested := standing.must_pass - standing.host_only:
        passed = standing.passed - standing.host_only_passed
        waived = f", {standing.waived} waived" if standing.waived else ""
        parts.append(f"{passed} of {tested} cases passed ({standing.on_card} on the card){waived}")
    if standing.host_only:
        parts.append(f"{standing.host_only_passed} of {standing.host_only} host-only cases passed")
    return "; ".join(parts)


def claim_line(claim: Claim) -> str:
    return ", ".join(filter(None, (f"{claim.target}: {claim.verdict.value}", counts(claim))))


def circumstances(result: Result) -> list[str]:
    """What a reader must know beside the verdict."""
    selection = result.selection
    narrowed = [f"-m {selection.markers!r}"] * bool(selection.markers)
    narrowed += [f"-k {selection.keywords!r}"] * bool(selection.keywords) + selection.paths
    narrowed += [f"{len(selection.cases)} named cases"] * bool(selection.cases)
    roundings = sorted({name for scope in result.scopes.values() for name in scope.roundings})
    lines = {
        "Selection": ", ".join(narrowed),
        "Serving conditions turned off": ", ".join(result.conditions_off),
        "Roundings that the backend declares": ", ".join(roundings),
        "Models": ", ".join(f"{model.name} ({model.digest[:12]})" for model in result.models),
        "Shard": str(result.shard or ""),
        "Merged from": f"{result.merged_shards} shards" if result.merged_shards else "",
        "Resumed": "; ".join(
            f"{it.started:%Y-%m-%d %H:%M %Z}, with {it.finished_before} cases finished"
            for it in result.resumed
        ),
    }
    notices = result.health_lines() + result.notices
    return [f"{name}: {text}" for name, text in lines.items() if text] + notices
