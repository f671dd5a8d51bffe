"""Finds the files that a command names: on disk, in the download cache, or in the catalog."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from infercts.errors import InputError, unknown
from infercts.memory.catalog import Entry, catalog_by_id
from infercts.memory.configs.command import Command
from infercts.memory.downloads import REPOSITORY, Download, cache_folder, download_of
from infercts.memory.estimate import Files
from infercts.memory.flags import file_name
from infercts.memory.gguf_reader import first_shard, read_gguf
from infercts.memory.launch import Launch
from infercts.memory.model import Model
from infercts.memory.planning.profile import Profile
from infercts.memory.projector import projector_of

# The drafts that a repository may ship beside its model, in the server's order of preference.
_SIDE_DRAFTS = {
    "draft-mtp": "mtp-",
    "draft-dspark": "dspark-",
    **dict.fromkeys(("draft-dflash", "draft-dflash2", "draft-lilicorr"), "dflash-"),
    "draft-eagle3": "eagle3-",
}


def find_model(name: str, notes: list[str], shards: Sequence[str] = ()) -> Profile:
    """`name` is a GGUF, a cached repository, a catalog id, or a catalog model's file name."""
    if _is_repository(name):
        launch = with_local_files(name, Launch(), Command([]), notes, [])
        profile = find_model(str(launch.model_file), notes)
        files = find_files(profile.files.model, launch, notes)
        return replace(profile, files=files, projector_file=launch.projector_file)
    if not os.path.lexists(name):
        catalog = catalog_by_id()
        for entry in catalog.values():
            for variant in entry.variants:
                if name.lower() in (entry.id, variant.file.lower()):
                    notes.append(_from_catalog(entry, variant.quant))
                    return entry.profile(variant)
        if not name.lower().endswith(".gguf") and os.sep not in name:
            raise InputError(f"{name} is no file, and an {unknown('catalog id', name, catalog)}")
    model = Model(read_gguf(Path(name), [Path(shard) for shard in shards]))
    is_sharded = any(weight.shard for weight in model.header.weights)
    file = str(first_shard(Path(name))) if is_sharded else name
    return Profile(files=Files(model), model_file=file, mtp=model.has_head)


def _is_repository(name: str) -> bool:
    is_file = name.lower().endswith(".gguf") or os.path.lexists(name)
    return not is_file and bool(REPOSITORY.fullmatch(name))


def with_local_files(
    name: str | None, launch: Launch, command: Command, notes: list[str], warnings: list[str]
) -> Launch:
    """With paths that open here, and the files that `-hf` adds. `name` replaces the model's."""
    cache = Path(command.local(cache_folder(command.environment)))
    wanted_draft = launch.draft_file
    model, draft, projector = (
        file and command.local(file)
        for file in (launch.model_file, launch.draft_file, launch.projector_file)
    )
    shards = tuple(map(command.local, launch.shards))
    launch = replace(launch, draft_file=draft, projector_file=projector, shards=shards)
    if name and _is_repository(name):
        name, launch = None, replace(launch, repository=name)
    if launch.draft_repository:
        launch = _with_draft(launch, download_of(launch.draft_repository, cache), wanted_draft)
    if launch.repository:
        download = download_of(launch.repository, cache)
        if cached := download.model(launch.repository_file):
            model = str(download.snapshot / cached)
        elif not name:
            raise download.lacks(launch.repository_file)
        if not download.files:
            warnings.append(
                f"{launch.repository} is not in the download cache ({cache}), so any projector "
                "that -hf would load with it is not priced: name it with --mmproj"
            )
        if (
            launch.finds_projector
            and not projector
            and (found := download.beside(cached, "mmproj"))
        ):
            notes.append(f"the repository's projector, {file_name(found)}, is loaded too")
            launch = replace(launch, projector_file=found)
        for kind in launch.speculation if not launch.draft_file else ():
            if kind in _SIDE_DRAFTS:
                found = download.beside(cached, _SIDE_DRAFTS[kind], download.quant)
                launch = replace(launch, draft_file=launch.draft_file or found)
    if not (name or model):
        raise InputError(
            "no model is named: give a MODEL, -m or -hf; for a preset, `model` or --models-dir"
        )
    return replace(launch, model_file=name or model)


def _with_draft(launch: Launch, download: Download, file: str | None) -> Launch:
    """A draft repository gives its side file if it has one, which then implies the method."""
    model = download.model(file)
    for kind, keyword in () if file else _SIDE_DRAFTS.items():
        is_wanted = kind in launch.speculation or not launch.speculation
        if is_wanted and (found := download.beside(model, keyword, download.quant)):
            return replace(launch, draft_file=found, speculation=launch.speculation or (kind,))
    if not model:
        raise download.lacks(file)
    return replace(launch, draft_file=str(download.snapshot / model))


def _from_catalog(entry: Entry, quant: str) -> str:
    caveat = "" if entry.exact else "; a published file's mix of types may differ a little"
    return f"{entry.id} ({quant}) is priced from the catalog's header{caveat}"


def find_files(model: Model, launch: Launch, notes: list[str]) -> Files:
    """With the draft and the projector that the flags name."""
    draft = projector = None
    if file := launch.draft_file:
        entry = _entry_for_absent(file, notes)
        draft = entry.head.model if entry and entry.head else _draft_model(Path(file), model)
    if file := launch.projector_file:
        entry = _entry_for_absent(file, notes)
        projector = (
            entry.projector.sizes
            if entry and entry.projector
            else projector_of(read_gguf(Path(file)))
        )
    return Files(model, draft, projector)


def _draft_model(path: Path, target: Model) -> Model:
    """EAGLE and DFlash drafts may have no token embeddings, and use their target's."""
    header = read_gguf(path)
    if not any(weight.name == "token_embd.weight" for weight in header.weights):
        borrowed = replace(target.outer["token_embd"], size=0, shard=0, offset=0)
        header = replace(header, weights=[borrowed, *header.weights])
    return Model(header)


def _entry_for_absent(file: str, notes: list[str]) -> Entry | None:
    for entry in () if os.path.lexists(file) else catalog_by_id().values():
        if any(part and part.file == file for part in (entry.head, entry.projector)):
            notes.append(f"{file} is not here, so it is priced from the catalog")
            return entry
    return None
