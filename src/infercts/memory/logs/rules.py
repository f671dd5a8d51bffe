"""A table from kinds of log lines to what each one means."""

import re
from collections.abc import Callable
from typing import NamedTuple

Handler = Callable[..., None]
SIZE = r"(\d{1,10}(?:[.,]\d+)?)"


class Rule(NamedTuple):
    keywords: tuple[str, ...]  # such a line holds one of them, which is quick to check
    pattern: re.Pattern[str]
    handler: Handler  # takes its subject, and then the pattern's groups


class Rules:
    """The first rule that matches a line applies."""

    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self.keywords: set[str] = set()

    def on(self, keywords: str, pattern: str) -> Callable[[Handler], Handler]:
        """With no keywords, it sees only the lines that have another rule's."""

        def register(handler: Handler) -> Handler:
            self._rules.append(Rule(tuple(keywords.split("|")), re.compile(pattern), handler))
            self.keywords.update(filter(None, self._rules[-1].keywords))
            return handler

        return register

    def apply(self, line: str, subject: Callable[[], object]) -> bool:
        """Whether a rule matched. Only then is the subject asked for."""
        for keywords, pattern, handler in self._rules:
            if any(map(line.__contains__, keywords)) and (found := pattern.search(line)):
                handler(subject(), *found.groups())
                return True
        return False


def as_float(text: str) -> float:
    return float(text.replace(",", "."))
