"""The files that `-hf` loads, as llama-server finds them in its download cache."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from msgspec import Struct

from infercts.errors import InputError

REPOSITORY = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?::([\w.-]+))?")
# The first variable that is set, and the cache's place under it.
_CACHES = {
    "LLAMA_CACHE": "",
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "/hub",
    "XDG_CACHE_HOME": "/huggingface/hub",
    "HOME": "/.cache/huggingface/hub",
    "USERPROFILE": "/.cache/huggingface/hub",
}
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")
_NO_MODEL = re.compile(r"imatrix|mmproj|(mtp|dflash|eagle3|dspark)-|-(?!00001)\d{5}-of-\d{5}\.")


def cache_folder(environment: Mapping[str, str]) -> str:
    places = (environment[name] + under for name, under in _CACHES.items() if environment.get(name))
    return next(places, "~/.cache/huggingface/hub")


class Download(Struct, frozen=True):
    """The GGUFs of one repository that are in the cache."""

    name: str
    quant: str
    snapshot: Path
    files: list[PurePosixPath]

    def model(self, file: str | None = None) -> PurePosixPath | None:
        if file:
            return PurePosixPath(file) if PurePosixPath(file) in self.files else None
        models = [path for path in self.files if not _NO_MODEL.search(path.name)]
        for quant in [self.quant] if self.quant else _USUAL_QUANTS:
            for path in models:
                if re.search(rf"(?i)(^|[-./]){re.escape(quant)}[.-]", str(path)):
                    return path
        return None if self.quant else next(iter(models), None)

    def beside(self, model: PurePosixPath | None, keyword: str, quant: str = "") -> str | None:
        """The nearest file with that word: by folder, then by its quant's name, then by bits."""
        folder = model.parent if model else PurePosixPath()
        bits = _bits(f"-{quant}.gguf" if quant else str(model))

        def distance(path: PurePosixPath) -> tuple[int, bool, int]:
            is_exact = f"-{quant}.".upper() in str(path).upper()
            return -len(path.parts), not is_exact, abs(_bits(str(path)) - bits)

        near = [p for p in self.files if keyword in str(p) and folder.is_relative_to(p.parent)]
        return str(self.snapshot / min(near, key=distance)) if near else None

    def lacks(self, file: str | None) -> InputError:
        wanted = file or f"{self.quant or 'GGUF'} model"
        cached = ", ".join(map(str, self.files))
        if not cached:
            return InputError(
                f"{self.name} is no file, and is not in the download cache ({self.snapshot}): "
                "download it first, or set LLAMA_CACHE to the cache that has it"
            )
        return InputError(
            f"the download cache has no {wanted} of {self.name.partition(':')[0]}, only {cached}"
        )


def download_of(repository: str, cache: Path) -> Download:
    if not (found := REPOSITORY.fullmatch(repository)):
        raise InputError(f"{repository!r} is no repository: expected OWNER/NAME[:QUANT]")
    owner, name, quant = found.groups("")
    folder = cache / f"models--{owner}--{name}"
    for ref in sorted(folder.glob("refs/*"), key=lambda path: path.name != "main"):
        with suppress(OSError, UnicodeError):
            if re.fullmatch("[0-9a-fA-F]{40}", commit := ref.read_text().strip()):
                snapshot = folder / "snapshots" / commit
                files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
                return Download(repository, quant, snapshot, [*map(PurePosixPath, sorted(files))])
    return Download(repository, quant, cache, [])


def _bits(file: str) -> int:
    found = re.search(r"[-.][A-Za-z_]*(\d+)\w*\.gguf$", re.sub(r"-\d{5}-of-\d{5}", "", file))
    return int(found[1]) if found else 0
