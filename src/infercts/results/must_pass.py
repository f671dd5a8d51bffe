"""The pinned must-pass lists, against which a removed or renamed case shows."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import msgspec
import yaml

from infercts.errors import InputError
from infercts.results.records import Case, Claim, Outcome
from infercts.targets import Target
from infercts.yaml_files import read_yaml

PIN = "suite/must-pass.yaml"
PIN_COMMAND = "pytest --pin-must-pass"


class MustPass(msgspec.Struct, kw_only=True):
    format: int = 1
    version: int
    portable: list[str]
    targets: dict[str, list[str]]  # each one's own cases

    def of(self, target: str) -> set[str]:
        return {*self.portable, *self.targets.get(target, ())}

    def mark_missing(self, cases: dict[str, Case], targets: Iterable[str]) -> None:
        """Adds each pinned case that the suite no longer lists, for whatever reason."""
        for target in targets:
            for case_id in self.of(target):
                case = cases.setdefault(case_id, Case(id=case_id, outcome=Outcome.MISSING))
                if target not in case.targets:
                    case.targets = [*case.targets, target]

    def claim(self, name: str, targets: Mapping[str, Target], archs: Collection[str]) -> Claim:
        """Not yet judged. `archs` are those of the cards that are here."""
        target = targets.get(name)
        return Claim(
            target=name,
            arch=target.arch if target else None,
            list_version=self.version,
            list_digest=self.digest(name),
            only_on_silicon=[*target.only_on_silicon]
            if target and target.arch not in archs
            else [],
        )

    def digest(self, target: str) -> str:
        return hashlib.sha256("\n".join(sorted(self.of(target))).encode()).hexdigest()


def read_pin(root: Path) -> MustPass:
    try:
        return read_yaml(root / PIN, MustPass)
    except InputError as problem:
        raise InputError(f"{problem}; `{PIN_COMMAND}` writes it") from None


def repinned(old: MustPass | None, own_targets: dict[str, list[str]]) -> MustPass:
    """`own_targets` has each case's targets, and none for a portable one."""
    cases = sorted(own_targets)
    names = sorted({name for own in own_targets.values() for name in own})
    new = MustPass(
        version=old.version if old else 1,
        portable=[case for case in cases if not own_targets[case]],
        targets={name: [case for case in cases if name in own_targets[case]] for name in names},
    )
    if old and new != old:
        new.version += 1
    return new


def as_yaml(pin: MustPass) -> str:
    listed = yaml.safe_dump(msgspec.to_builtins(pin), sort_keys=False, width=2**20)
    return f"# Written by `{PIN_COMMAND}`.\n{listed}"
