"""A fault is an edit to one source file, made in a copy of the package."""

import importlib.util
import shutil
from pathlib import Path

import msgspec
from msgspec import Struct

PACKAGE = Path(importlib.util.find_spec("infercts").origin).parent
HERE = Path(__file__).parent


def _indexer(*names):
    return [f"indexer/test_{name}.py" for name in names]


# The cases that can reach a file, by the first prefix that fits. Paths are within suite/.
_CASES = {
    "kernels/attention/": ["attention", "selftest/kernels/test_builtin.py"],
    "kernels/sconv/": ["sconv"],
    "kernels/indexer/quantize": _indexer("quantize", "q_quantize", "k_store"),
    "kernels/indexer/page": _indexer("k_store", "logits"),
    "kernels/indexer/topk": [
        *_indexer("topk", "layers"),
        "selftest/kernels/test_builtin_indexer.py",
    ],
    "kernels/indexer/threshold": _indexer("topk"),
    "kernels/indexer/logits": _indexer("logits", "layers"),
    "kernels/indexer/candidates": _indexer("layers"),
    "kernels/indexer/": _indexer("planning", "logits", "layers"),
    "memory/": ["memory"],
}


class Fault(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    file: str  # within the package
    edits: dict[str, str]  # text that stands once in the file, and what takes its place
    source: str = ""  # the report that it is modelled on
    only: tuple[str, ...] = ()  # cases, in place of all that can reach the file
    marker: str = ""
    large: bool = False  # whether cases that the interpreter usually skips run too

    @property
    def subject(self):
        return self.file.removeprefix("kernels/").partition("/")[0]

    @property
    def cases(self):
        return self.only or next(x for prefix, x in _CASES.items() if self.file.startswith(prefix))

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


def named_faults():
    return [
        fault
        for path in sorted((HERE / "catalogue").glob("*.yaml"))
        for fault in msgspec.yaml.decode(path.read_bytes(), type=list[Fault])
    ]
