"""Keeps what identifies a user or a peer, or lets anyone act as one, out of what is written."""

import getpass
import hashlib
import ipaddress
import os
import pwd
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from infercts.results.text import bounded

Record = TypeVar("Record", bound=msgspec.Struct)

HIDDEN = "(set)"
_SECRET = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSW(OR)?D|KEY|CREDENTIALS?|USER(NAME)?|LOGNAME"
    r"|ADDR(ESS)?|HOST(NAME)?|IP|PROXY|URL|ENDPOINT)$",
    re.IGNORECASE,
)
_ADDRESS = re.compile(
    r"(?<![\w.+-])(?<!version )\d{1,3}(?:\.\d{1,3}){3}(?![\w+-]|\.\w)"
    r"|(?<![\w:])(?:[0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4}(?![\w:])",
    re.IGNORECASE,
)
# These fields name the suite's own things, and must stay as they are to be understood.
_KEPT = {"id", "cases", "type", "operation", "subject", "model", "targets"}
_VERSIONS = {"driver", "runtime", "torch", "triton", "version", "backend_version"}


def switch_value(name: str, value: str | None) -> str | None:
    return value and (HIDDEN if _SECRET.search(name) else bounded(value))


def host_label(host: str) -> str:
    """Enough to tell hosts apart, and not to reach one."""
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.partition(".")[0]
    # Salted, since there are few enough addresses to try them all.
    return f"host-{hashlib.sha256(_salt() + host.encode()).hexdigest()[:6]}"


@cache
def _salt() -> bytes:
    return os.urandom(16)


def anonymous(record: Record) -> Record:
    return msgspec.convert(_walk(msgspec.to_builtins(record), ""), type(record))


def _walk(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        if {"id", "outcome"} <= value.keys():  # what a case printed could be anything
            value = value | {"output": None}
        return value if key == "digests" else {name: _walk(it, name) for name, it in value.items()}
    if isinstance(value, list | tuple):
        return [_walk(item, key) for item in value]
    if not isinstance(value, str) or key in _KEPT:
        return value
    return _without_users(value) if key in _VERSIONS else anonymous_text(value)


def anonymous_text(text: str) -> str:
    text = _without_users(text)
    return _ADDRESS.sub(_hidden_address, text) if "." in text or ":" in text else text


def _hidden_address(match: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return match[0]
    return match[0] if address.is_loopback or address.is_unspecified else "(address)"


def _without_users(text: str) -> str:
    if "/" not in text and "@" not in text:
        return text
    for pattern, replacement in _user_patterns(os.path.expanduser("~"), _login()):  # noqa: PTH111
        text = pattern.sub(replacement, text)
    return text


def _login() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return ""


@cache
def _user_patterns(home: str, login: str) -> list[tuple[re.Pattern[str], Any]]:
    homes, names = {home, os.path.realpath(home)}, {login}
    with suppress(KeyError):
        account = pwd.getpwuid(os.getuid())
        names.add(account.pw_name)
    names |= {Path(path).name for path in homes} - {"home", "tmp"}
    own = [re.escape(path) for path in sorted(homes, key=len, reverse=True) if len(path) > 1]
    any_home = "|".join([*own, r"(?:/var|/usr|/export)?/(?:home\d*|Users)/[\w.@-]+"])
    # A compiler's option runs straight into its path, as in -I/home/me/include.
    start = (
        r"(?:(?<![\w./-])|(?<=[\s'\"=,]-[A-Za-z])|(?<=^-[A-Za-z])|(?<=-isystem)|(?<=://)|(?<=\\n))"
    )
    name = re.compile(rf"(?<=[/_-])(?:{'|'.join(map(re.escape, filter(None, names)))})(?![A-Za-z])")
    return [
        (re.compile(rf"{start}(?:{any_home})(?![\w@-]|\.\w)"), "~"),
        (re.compile(r"(?<=://)[^/\s@]+@"), ""),
        (re.compile(r"(?<=pytest-of-)[\w.@-]+"), "$USER"),
        (re.compile(rf"{start}(?:/[\w.@+-]+)+"), lambda path: name.sub("$USER", path[0])),
        (
            re.compile(rf"\b(?:{'|'.join(map(re.escape, filter(None, names)))})@[\w.-]+"),
            "(address)",
        ),
    ]
