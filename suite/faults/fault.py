"""A fault is an edit to one source file, made in a copy of the package."""

import importlib.util
import shutil
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

PACKAGE = Path(importlib.util.find_spec("infercts").origin).parent
HERE = Path(__file__).parent


class Fault(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    file: str  # within the package
    edits: dict[str, str]  # text that stands once in the file, and what takes its place
    source: str = ""  # the report that it is modelled on
    only: tuple[str, ...] = ()  # cases, in place of all that can reach the file
    marker: str = ""
    large: bool = False  # whether cases that the interpreter usually skips run too
    on_gpu: str = ""  # if only a GPU shows it: the cases of test_silicon.py to try, as for -k

    @property
    def is_in_torch_backend(self):
        """There every crossing runs at full size, so faults that need a combination go there."""
        return self.file.startswith("backends/plain/")

    @property
    def subject(self):
        if self.is_in_torch_backend:
            owners = (name for name, listed in catalogues().items() if self in listed.faults)
            return next(owners, Path(self.file).stem)
        return self.file.removeprefix("kernels/").partition("/")[0]

    @property
    def cases(self):
        if self.on_gpu:
            return ("common/test_silicon.py",)
        if self.is_in_torch_backend:
            return self.only or ("common/test_crossings.py",)
        reached_by = catalogues()[self.subject].reached_by
        return self.only or next(
            reached_by[start] for start in reached_by if self.file.startswith(start)
        )

    def faulty_text(self):
        text = (PACKAGE / self.file).read_text()
        for old, new in self.edits.items():
            if text.count(old) != 1:
                raise ValueError(f"{self.name}: {old!r} is {text.count(old)} times in {self.file}")
            text = text.replace(old, new)
        return text

    def plant(self, folder):
        """Makes `folder` a path from which a faulty infercts is imported."""
        shutil.copytree(PACKAGE, folder / "infercts", ignore=shutil.ignore_patterns("_kit"))
        (folder / "infercts" / self.file).write_text(self.faulty_text())


class Catalogue(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A subject's faults.yaml."""

    # The cases within suite/ that can reach a file, by the first start of its path that fits.
    reached_by: dict[str, tuple[str, ...]]
    planners: tuple[str, ...] = ()  # files that are mutated, besides every *_kernel.py
    other_paths: tuple[dict[str, str], ...] = ()  # fields of a target that select other kernel code
    faults: tuple[Fault, ...]


@cache
def catalogues():
    paths = sorted(HERE.parent.glob("*/faults.yaml"))
    return {
        path.parent.name: msgspec.yaml.decode(path.read_bytes(), type=Catalogue) for path in paths
    }


def named_faults():
    return [fault for catalogue in catalogues().values() for fault in catalogue.faults]
