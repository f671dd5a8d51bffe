"""The catalog: models whose headers ship with the package."""

from functools import cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from infercts.errors import InputError
from infercts.memory.estimate import Files
from infercts.memory.header import SUFFIX, read_stored
from infercts.memory.model import Model
from infercts.memory.planning.intents import EVERYDAY_WINDOW, nearest, postures_of
from infercts.memory.planning.profile import Profile
from infercts.memory.planning.search import Plan, Planner, Room, windows
from infercts.memory.projector import Projector
from infercts.memory.units import GIB, MIB

FOLDER = Path(__file__).parent


class HardwareBudget(Struct, frozen=True):
    """Plans fit `usable_vram_bytes`. With `uma` that is the one pool, and RAM adds nothing."""

    usable_vram_bytes: int
    total_device_bytes: int
    ram_available_bytes: int  # for weights that spill, with the rest of the host's buffers
    uma: bool = False


class Variant(Struct, frozen=True, forbid_unknown_fields=True):
    quant: str
    file: str
    header: str

    @property
    def model(self) -> Model:
        return _stored_model(self.header)


class KnownProjector(Struct, frozen=True, forbid_unknown_fields=True):
    file: str
    weights_mib: float
    compute_mib: float

    @property
    def sizes(self) -> Projector:
        return Projector(round(self.weights_mib * MIB), round(self.compute_mib * MIB))


class Entry(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    variants: tuple[Variant, ...]
    exact: bool = False
    compute_rate: int = 0
    head: Variant | None = None
    projector: KnownProjector | None = None

    @property
    def mtp(self) -> bool:
        return bool(self.head) or self.variants[0].model.has_head

    def profile(self, variant: Variant) -> Profile:
        """At the lean posture, with the MTP head if there is one."""
        head, projector = self.head, self.projector
        return Profile(
            files=Files(
                variant.model, head.model if head else None, projector.sizes if projector else None
            ),
            model_file=variant.file,
            head_file=head.file if head else None,
            projector_file=projector.file if projector else None,
            quant=variant.quant,
            compute_rate=self.compute_rate,
            mtp=self.mtp,
        )

    def launch_plan(self, variant: Variant, budget: HardwareBudget) -> Plan:
        """The largest window, then prefill if that still fits. Raises ValueError if none does."""
        room = Room(
            device=min(budget.usable_vram_bytes, budget.total_device_bytes),
            unified=budget.uma,
            host_if_spilled=budget.ram_available_bytes,
            spills_layers=True,
        )
        postures = postures_of(replace(self.profile(variant), unified=budget.uma))
        if plan := Planner(room).search(postures, windows(postures[0]), EVERYDAY_WINDOW):
            return plan
        short = nearest(postures[-1], room).device_short / GIB
        raise InputError(f"{self.id} does not fit: its smallest launch needs {short:.2f} GiB more")


class _Catalog(Struct, forbid_unknown_fields=True):
    format: int
    models: list[Entry]


@cache
def _stored_model(name: str) -> Model:
    return Model(read_stored(FOLDER / f"{name}{SUFFIX}"))


def catalog_by_id() -> dict[str, Entry]:
    from infercts.yaml_files import read_yaml  # only here, since PyYAML is slow to import

    return {entry.id: entry for entry in read_yaml(FOLDER / "catalog.yaml", _Catalog).models}
