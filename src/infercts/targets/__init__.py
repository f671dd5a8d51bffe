"""Targets: one YAML file for each kind of GPU that can be qualified."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import yaml

from infercts.errors import InputError, unknown
from infercts.yaml_files import Fields, read_yaml

FORMAT = 1
FOLDER_VARIABLE = "INFERCTS_TARGETS"
# Stands in for a target's name on a GPU that has none.
PORTABLE = "portable"

Positive = Annotated[int, msgspec.Meta(gt=0)]


class Target(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    description: str
    arch: Annotated[str, msgspec.Meta(pattern=r"^(sm_[0-9]{2,}|gfx[0-9a-f]{3,})$")]
    warp_size: Literal[32, 64]
    shared_memory_bytes: Positive  # the most that one block can have
    compute_units: Positive  # of the card that a rehearsal plans for
    fp8: Literal["e4m3fn", "e4m3fnuz"] | None
    fp4_dot: Literal["unpacked", "scaled"] = "unpacked"  # "scaled" where there are FP4 matrix units
    indexer_layout: Literal["natural", "preshuffled"] = "natural"
    only_on_silicon: tuple[str, ...] = ()  # what a rehearsal on another card leaves unshown

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")


def card_model(name: str, arch: str, compute_units: int, memory_bytes: int) -> str:
    """The name alone will not do: it may be generic, and a partition has its card's."""
    return f"{name} ({arch}, {compute_units} units, {memory_bytes / 2**30:.0f} GiB)"


def read_target(path: Path) -> Target:
    def named_after_file(fields: Fields) -> Fields:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", path.stem):
            raise ValueError("its name becomes a pytest marker, so use only a-z, 0-9 and _")
        if "name" in fields:
            raise ValueError("remove `name`: a target is named after its file")
        del fields["format"]
        return fields | {"name": path.stem}

    return read_yaml(path, Target, newest_format=FORMAT, prepare=named_after_file)


def as_yaml(target: Target) -> str:
    fields = msgspec.to_builtins(target)
    del fields["name"], fields["only_on_silicon"]
    return yaml.safe_dump({"format": FORMAT, **fields}, sort_keys=False)


def all_targets() -> dict[str, Target]:
    """The built-in targets, then those in the user's folder."""
    folders = [Path(__file__).parent]
    if own := os.environ.get(FOLDER_VARIABLE):
        if not Path(own).is_dir():
            raise InputError(f"{FOLDER_VARIABLE} is {own!r}, which is not a folder")
        folders.append(Path(own))
    targets: dict[str, Target] = {}
    for folder in folders:
        for path in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")]):
            if path.stem in targets or path.stem == PORTABLE:
                raise InputError(f"target file {path}: the name {path.stem!r} is taken")
            targets[path.stem] = read_target(path)
    return targets


def target_named(name: str) -> Target:
    targets = all_targets()
    if name not in targets:
        raise InputError(unknown("target", name, targets))
    return targets[name]
