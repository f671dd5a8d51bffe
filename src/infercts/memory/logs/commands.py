"""The llama-server command that heads a log, after any prompt and over any number of lines."""

import re
import shlex
from collections.abc import Sequence
from itertools import takewhile

from infercts.errors import InputError
from infercts.memory.flags import sizing_flags
from infercts.memory.logs.privacy import Peers, without_folder

KEYWORDS = ("llama-server", "llama serve", "llama.cpp:")
_MAX_CHARACTERS = 2**16
_FLAG = r"--?[A-Za-z]"
_PROGRAM = re.compile(
    r"(?<![\w-])(?<!-u )(?<!-t )(?<!unit[ =])(?<!name[ =])(?<!logs )"  # not a service's name
    r"(?:llama-server(?:\.exe)?|llama serve|llama\.cpp:server[\w.-]*)[\"']?"
    rf"(?= {_FLAG}| ?[\\`^]$)"
)
_CONTINUED = re.compile(r" ?[\\`^]$")
_SECOND_PROMPT = re.compile(r"^(?:\w*>+|More\?|∙) ")
# What follows the flags: the shell's redirections, or the rest of a supervisor's message.
_END = re.compile(r" (?:[\d*]?>|[|&;#])|; |;$|, env: | \(code=")
_WINDOWS = re.compile(r"\.exe\b|[A-Za-z]:\\|\.\\\w+[\\-]|^PS ")
_MODEL_FLAGS = {"-m", "--model", "-hf", "-hfr", "--hf-repo", "-mu", "--model-url"}
_VARIABLE = re.compile(r"\$[\w{(]|%\w+%")


class Command:
    def __init__(self, before: str, text: str) -> None:
        self._is_quoted = before.count('"') % 2 == 1  # as in ollama's cmd="..."
        self._is_windows = bool(_WINDOWS.search(before))
        self._prefix, self._text = _pattern_of(before)[:-1], text

    @classmethod
    def starting_in(cls, line: str) -> "Command | None":
        found = _PROGRAM.search(line)
        return cls(line[: found.end()], line[found.end() :]) if found else None

    @property
    def continues(self) -> bool:
        return bool(_CONTINUED.search(self._text)) and len(self._text) < _MAX_CHARACTERS

    def add(self, line: str) -> None:
        """Whatever began the first line too, but for its digits, is the log's own prefix."""
        pairs = zip(self._prefix, _pattern_of(line), strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        line = " ".join(line.split()[shared:])
        self._text = f"{_CONTINUED.sub('', self._text)} {_SECOND_PROMPT.sub('', line)}"

    def flags(self, peers: Peers) -> list[str] | None:
        """None where it starts no model, or cannot be read whole, as when it is cut short."""
        if self._text.endswith(("...", "…")) or self.continues:
            return None
        text = re.split(r'(?<!\\)"', self._text)[0] if self._is_quoted else self._text
        words = shlex.shlex(_END.split(text)[0], posix=True)
        words.whitespace_split, words.commenters = True, ""
        if self._is_windows or re.search(r" [A-Za-z]:\\", text):
            words.escape = ""
        try:
            given = list(words)
        except ValueError:
            return None
        flags = shared_flags(given, peers)
        return flags if flags or _MODEL_FLAGS.intersection(given) else None


def _pattern_of(text: str) -> list[str]:
    return re.sub(r"\d+", "0", text).split()


def shared_flags(words: Sequence[str], peers: Peers) -> list[str] | None:
    """Those that bear on memory, without folders or addresses. None if any cannot be read."""
    groups: list[list[str]] = []
    for word in words:
        if re.match(_FLAG, word):
            groups.append([word])
        elif groups:
            groups[-1].append(word)
    for name, *values in groups:
        if name == "--rpc" and values:
            peers.expect(values[0])
    kept = []
    for group in groups:
        if (flag := _sizing_flag(group)) is None:
            return None
        kept += [without_folder(peers.as_devices(word)) for word in flag]
    return None if any(map(_VARIABLE.search, kept)) else kept


def _sizing_flag(group: list[str]) -> list[str] | None:
    """Stray words after a flag and its value are another line's, and are dropped."""
    for words in (group[:2], group[:1]):
        try:
            return sizing_flags(words)
        except InputError:
            continue
    return None if len(group) > 1 else _without_value(group[0])


def _without_value(name: str) -> list[str] | None:
    """An option whose value starts with a dash is lost only if it bears on memory."""
    return None if sizing_flags([name, "0"]) else []
