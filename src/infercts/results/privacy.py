"""Keeps what identifies a user, or lets anyone act as one, out of a result."""

import re
from pathlib import Path

import msgspec

from infercts.results.records import Result

_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|KEY|CREDENTIALS?|USER(NAME)?|LOGNAME)$", re.I)


def switch_value(name: str, value: str | None) -> str | None:
    return "(set)" if value and _SECRET.search(name) else value


def anonymous(result: Result) -> Result:
    """Paths in tracebacks, commands and switches start from `~`."""
    homes = [r"/(?:home|Users)/[\w.@-]+"]
    if len(own := str(Path.home())) > 1:
        homes.insert(0, re.escape(own))
    text = msgspec.json.encode(result).decode()
    # The second alternative is the start of a line, as JSON writes it.
    text = re.sub(rf"(?:(?<![\w.-])|(?<=\\n))(?:{'|'.join(homes)})(?![\w.@-])", "~", text)
    text = re.sub(r"pytest-of-[\w.@-]+", "pytest-of-user", text)
    return msgspec.json.decode(text, type=Result)
