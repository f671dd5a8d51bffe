"""Reads each folder's tiers.yaml, which says which of its cases are `smoke` and which `slow`."""

import re
from functools import cache
from pathlib import Path

from msgspec import Struct, yaml

SUITE = Path(__file__).parents[1]


class Tiers(Struct, frozen=True, forbid_unknown_fields=True):
    """An entry is a file, a test or one case, as in an id. In it, * stands for any text."""

    smoke: tuple[str, ...] = ()
    slow: tuple[str, ...] = ()  # but for those that are smoke


@cache
def entries() -> dict[str, list[str]]:
    """By marker, with paths from the project's root."""
    found: dict[str, list[str]] = {"smoke": [], "slow": []}
    for path in sorted(SUITE.glob("*/tiers.yaml")):
        tiers = yaml.decode(path.read_bytes(), type=Tiers)
        for marker, listed in found.items():
            listed += [f"suite/{path.parent.name}/{entry}" for entry in getattr(tiers, marker)]
    return found


@cache
def matching(*listed: str) -> re.Pattern[str]:
    choices = "|".join(re.escape(entry).replace(r"\*", ".*") for entry in listed)
    return re.compile(rf"({choices})($|\[|::)")


def tier_of(case_id: str) -> str | None:
    return next((name for name, x in entries().items() if matching(*x).match(case_id)), None)
