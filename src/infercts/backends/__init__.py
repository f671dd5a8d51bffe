"""Finds the implementation under test."""

import hashlib
import importlib.util
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from infercts.backends.names import check_spelling
from infercts.backends.scopes import read_scopes
from infercts.errors import InputError, unknown
from infercts.protocol import Condition, Scope

DEFAULT_BACKEND = "builtin"
_BUILT_IN = {
    "builtin": "infercts.backends.builtin",
    "torch": "infercts.backends.plain",
    "vllm": "infercts.backends.peers.vllm_ops:Triton",
    "vllm-default": "infercts.backends.peers.vllm_ops:Default",
    "vllm-cuda": "infercts.backends.peers.vllm_ops:Cuda",
    "vllm-deepgemm": "infercts.backends.peers.vllm_ops:DeepGemm",
    "vllm-marlin": "infercts.backends.peers.vllm_ops:Marlin",
    "vllm-triton-kernels": "infercts.backends.peers.vllm_ops:TritonKernels",
    "vllm-rocm": "infercts.backends.peers.vllm_ops:Rocm",
    "vllm-flash": "infercts.backends.peers.vllm_ops:Flash",
    "vllm-flash-sinks": "infercts.backends.peers.vllm_ops:FlashSinks",
    "vllm-persistent-topk": "infercts.backends.peers.vllm_ops:PersistentTopk",
    "vllm-row-topk": "infercts.backends.peers.vllm_ops:RowTopk",
    "vllm-prefill-topk": "infercts.backends.peers.vllm_ops:PrefillTopk",
    "aiter": "infercts.backends.peers.aiter_ops:Triton",
    "aiter-fa": "infercts.backends.peers.aiter_ops:Flash",
    "aiter-fp8-indexer": "infercts.backends.peers.aiter_ops:Fp8Indexer",
    "flashinfer": "infercts.backends.peers.flashinfer_ops:Paged",
}
_NO_TRITON = (
    "it needs Triton, which is not installed. With CUDA or no GPU, `pip install 'triton>=3.6'`; "
    "with ROCm, use the Triton that comes with ROCm's torch"
)


@dataclass(frozen=True)
class Backend:
    name: str
    implementation: Any
    scopes: dict[str, Scope]  # one for each operation that it has
    # What it says of itself, for the result.
    version: str | None
    entry_points: dict[str, tuple[str, ...]]
    switches: tuple[str, ...]
    why_left_out: dict[str, str]  # by operation or feature
    location: str = ""  # as module[:attribute]

    def explained(self, message: str, left_out: Iterable[str]) -> str:
        return "; ".join([message, *filter(None, map(self.why_left_out.get, left_out))])

    def allowed(self, operation: str, conditions: frozenset[Condition]) -> frozenset[Condition]:
        """Those of the conditions that are inside the operation's scope."""
        return frozenset(c for c in conditions if c.value not in self.scopes[operation].without)


def load_backend(name: str) -> Backend:
    """A built-in name, an entry point's, or `module[:attribute]`, where module may be a file."""
    registered = {point.name: point.value for point in entry_points(group="infercts.backends")}
    known = registered | _BUILT_IN
    module, _, attribute = known.get(name, name).partition(":")
    is_file = module.endswith(".py")
    if is_file and not Path(module).is_file():
        raise InputError(f"backend {name!r}: there is no file {module}")
    folder = Path(module).resolve().parent if is_file else Path.cwd()
    if name not in known and str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        found: Any = _import_file(Path(module)) if is_file else importlib.import_module(module)
        for part in filter(None, attribute.split(".")):
            found = getattr(found, part)
        if isinstance(found, type):
            found = found()
    except KeyboardInterrupt:
        raise
    except BaseException as problem:  # sys.exit(0) and pytest.skip too, which would look green
        missing = problem.name if isinstance(problem, ModuleNotFoundError) else None
        if not module or (name not in known and f"{module}.".startswith(f"{missing}.")):
            choices = unknown("backend", name, known)
            raise InputError(f"{choices}, or give an importable module[:attribute]") from None
        cause = _NO_TRITON if missing == "triton" else f"{type(problem).__name__}: {problem}"
        cause = str(problem) if isinstance(problem, InputError) else cause
        raise InputError(f"backend {name!r} does not load: {cause}") from problem
    check_spelling(name, found)
    return Backend(
        name,
        found,
        read_scopes(name, found),
        _declared(name, found, "version", str | None) or None,
        _declared(name, found, "entry_points", dict[str, tuple[str, ...]] | None) or {},
        _declared(name, found, "switches", tuple[str, ...] | None) or (),
        _declared(name, found, "why_left_out", dict[str, str] | None) or {},
        known.get(name, name),
    )


def _declared(name: str, implementation: Any, attribute: str, kind: Any) -> Any:
    value = getattr(implementation, attribute, None)
    if callable(value) or isinstance(value, ModuleType):  # imported by a module, for its own use
        return None
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as problem:
        raise InputError(f"backend {name!r} has a bad `{attribute}`: {problem}") from None


def _import_file(path: Path) -> ModuleType:
    """Under a name of its own: another module with the file's name must not be tested instead."""
    name = f"infercts_backend_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path.resolve())
        assert spec is not None and spec.loader is not None  # noqa: PT018
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
