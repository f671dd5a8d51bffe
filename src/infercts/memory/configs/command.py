"""A command that starts llama-server, with the variables and folders that it runs with."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from msgspec import Struct

from infercts.errors import InputError

_SERVER = re.compile(r"(^|[/\\])llama[-_]server[^/\\]*$")
_IMAGE = re.compile(r"llama[-_.]?(cpp|server)")
_ASSIGNMENT = re.compile(r"(?:\$env:)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_DOCKER_SWITCH = re.compile(r"-[ditP]+|--(rm|init|privileged|read-only|detach|interactive|tty)")


class Command(Struct, frozen=True):
    flags: list[str]
    variables: dict[str, str] = {}  # its own, which go on top of this shell's
    mounts: dict[str, str] | None = None  # of a container: each path inside, and the one here
    folder: Path | None = None  # of the file that holds the command

    @property
    def environment(self) -> dict[str, str]:
        outside = dict(os.environ) if self.mounts is None else {"HOME": "/root"}
        return outside | self.variables

    def local(self, path: str) -> str:
        """Where a path of the server's is from here. A relative one may be beside its file."""
        inside = PurePosixPath(path)
        for target, source in sorted((self.mounts or {}).items(), reverse=True):
            if inside.is_relative_to(target):
                path = str(Path(source) / inside.relative_to(target))
                break
        path = os.path.expanduser(path)  # noqa: PTH111, since Path's raises for an unknown user
        beside = str(self.folder / path) if self.folder and path else path
        return path if os.path.lexists(path) or not os.path.lexists(beside) else beside


class Config(Struct, frozen=True):
    """A file that lists several models."""

    commands: dict[str, Command | None]  # None where another program serves the model
    # Of the sets of models that can be loaded at once, the one with the largest sum of these sizes.
    heaviest: Callable[[Mapping[str, float]], list[str]]
    rule: str  # which models stay loaded together, in words
    warnings: list[str] = []


def shell_words(text: str) -> list[str]:
    lines = [line.strip() for line in text.splitlines()]
    joined = " ".join(re.sub(r"\\$", "", line) for line in lines if not line.startswith("#"))
    words = shlex.shlex(joined, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.whitespace += "\N{NO-BREAK SPACE}"  # as pasted from a web page
    if re.search(r"\b[A-Za-z]:\\|\.exe\b", joined):  # on Windows, a backslash is part of a path
        words.escape = ""
    try:
        return list(words)
    except ValueError as problem:
        raise InputError(f"cannot split the command into words: {problem}") from None


def assignments(words: Sequence[str]) -> dict[str, str]:
    return {found[1]: found[2] for word in words if (found := _ASSIGNMENT.fullmatch(word))}


def mount(volume: str) -> dict[str, str]:
    """`SOURCE:TARGET[:MODE]`, or `source=SOURCE,target=TARGET`."""
    if found := re.fullmatch(r"(.+?):(/[^:]*)(:[\w,]+)?", volume):
        return {found[2]: found[1]}
    keys = assignments(volume.split(","))
    target = keys.get("target") or keys.get("dst") or keys.get("destination")
    source = keys.get("source") or keys.get("src")
    return {target: source} if target and source else {}


def read_command(words: Sequence[str], image: str = "") -> Command | None:
    """None if it starts another program. `image` is that of the container that it runs in."""
    names = [re.sub(r"^.*[/\\]|\.exe$", "", word) for word in words]
    for at, name in enumerate(names):
        rest = list(words[at + 1 :])
        inner = None
        if name in ("docker", "podman") and rest[:1] in (["run"], ["exec"]):
            return _in_container(rest[1:])
        if name in ("sh", "bash") and len(rest) > 1 and re.fullmatch(r"-\w*c", rest[0]):
            inner = read_command(shell_words(rest[1]))
        elif _SERVER.search(words[at]) and not _ASSIGNMENT.fullmatch(words[at]):
            inner = None if words[0].startswith("-") else Command(_before_redirection(rest))
        if inner:
            return Command(inner.flags, assignments(words[:at]) | inner.variables, inner.mounts)
    start = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
    flags = [word for word in words[start:] if word != "--server"]  # which the full image takes
    is_default_program = _IMAGE.search(image) and not start
    has_model = re.search(r"(^| )(-hf|--hf-repo|(-m|--model) .*\.gguf)( |$)", " ".join(flags))
    if not is_default_program and not has_model:
        return None
    return Command(_before_redirection(flags), assignments(words[:start]))


def _before_redirection(words: list[str]) -> list[str]:
    ends = (at for at, word in enumerate(words) if re.match(r"[12&]?>|[|&;]+$", word))
    return words[: next(ends, len(words))]


def _in_container(words: list[str]) -> Command | None:
    variables: dict[str, str] = {}
    mounts: dict[str, str] = {}
    program = []
    while words and words[0].startswith("-"):
        option, equals, value = words.pop(0).partition("=")
        if words and not equals and not _DOCKER_SWITCH.fullmatch(option):
            value = words.pop(0)
        if option in ("-e", "--env"):
            variables |= {value: os.environ[value]} if value in os.environ else assignments([value])
        elif option in ("-v", "--volume", "--mount"):
            mounts |= mount(value)
        elif option == "--entrypoint":
            program = [value]
        elif option == "--gpus" and (chosen := re.search(r"device=([\d,]*\d)", value)):
            variables["CUDA_VISIBLE_DEVICES"] = chosen[1]
    inner = read_command([*program, *words[1:]], image=words[0]) if words else None
    return Command(inner.flags, variables | inner.variables, mounts) if inner else None
