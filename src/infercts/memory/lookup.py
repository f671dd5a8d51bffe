"""Finds the files that a command names: on disk, or else in the catalog."""

import os
from pathlib import Path

from infercts.errors import InputError, unknown
from infercts.memory.catalog import Entry, catalog_by_id
from infercts.memory.estimate import Files
from infercts.memory.gguf_reader import first_shard, read_gguf
from infercts.memory.launch import Launch
from infercts.memory.model import Model
from infercts.memory.planning.profile import Profile
from infercts.memory.projector import projector_of


def find_model(name: str, notes: list[str]) -> Profile:
    """`name` is a GGUF, a catalog id, or the name that a plan gave to a catalog model's file."""
    if not os.path.lexists(name):
        catalog = catalog_by_id()
        for entry in catalog.values():
            for variant in entry.variants:
                if name.lower() in (entry.id, variant.file.lower()):
                    notes.append(_from_catalog(entry, variant.quant))
                    return entry.profile(variant)
        if not name.lower().endswith(".gguf") and os.sep not in name:
            raise InputError(f"{name} is no file, and an {unknown('catalog id', name, catalog)}")
    model = Model(read_gguf(Path(name)))
    is_sharded = any(weight.shard for weight in model.header.weights)
    file = str(first_shard(Path(name))) if is_sharded else name
    return Profile(files=Files(model), model_file=file, mtp=model.has_head)


def _from_catalog(entry: Entry, quant: str) -> str:
    caveat = "" if entry.exact else "; a published file's mix of types may differ a little"
    return f"{entry.id} ({quant}) is priced from the catalog's header{caveat}"


def find_files(model: Model, launch: Launch, notes: list[str]) -> Files:
    """With the draft and the projector that the flags name."""
    draft = projector = None
    if file := launch.draft_file:
        entry = _entry_for_absent(file, notes)
        draft = entry.head.model if entry and entry.head else Model(read_gguf(Path(file)))
    if file := launch.projector_file:
        entry = _entry_for_absent(file, notes)
        projector = (
            entry.projector.sizes
            if entry and entry.projector
            else projector_of(read_gguf(Path(file)))
        )
    return Files(model, draft, projector)


def _entry_for_absent(file: str, notes: list[str]) -> Entry | None:
    for entry in () if os.path.lexists(file) else catalog_by_id().values():
        if any(part and part.file == file for part in (entry.head, entry.projector)):
            notes.append(f"{file} is not here, so it is priced from the catalog")
            return entry
    return None
