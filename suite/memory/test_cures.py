"""Cures for the launches that ran out of memory on the H100."""

import pytest
from msgspec.structs import replace

from infercts.memory.estimate import Files, estimate
from infercts.memory.flags import read_flags
from infercts.memory.logs.fixtures import header_stem, read_fixture
from infercts.memory.logs.shortfall import room_of
from infercts.memory.planning.cures import cures
from infercts.memory.units import MIB
from suite.memory.models import stored_model
from suite.memory.recordings import CARD, H100

pytestmark = pytest.mark.memory

USABLE = 81079 * MIB


def failed_launch(name):
    """Its load, and a function that prices flags for its files."""
    (load,) = read_fixture(H100 / f"{name}.yaml").loads
    logged = filter(None, (load.model, load.draft))
    files = Files(*(stored_model(header_stem(model.file)) for model in logged))

    def price(words, detail="exact"):
        launch = read_flags(words)[0]
        return estimate(files if launch.draft_file else replace(files, draft=None), launch, detail)

    return load, files, price


@pytest.mark.parametrize(
    ("name", "cheapest"),
    [
        ("qwen3.8-flash-next-01", "-np 1"),
        ("llama-3.1-8b-18", "-fa on"),
        ("qwen3-32b-03", "-ctk q8_0 -ctv q8_0"),
    ],
    ids=lambda value: value.split()[0].strip("-"),
)
def test_the_cheapest_cure_fits(name, cheapest):
    load, files, price = failed_launch(name)
    cure = next(cures(files, load.args, price, lambda found: found.price_on(CARD) <= USABLE))
    (change,) = cure.changes
    assert " ".join(change.adds) == cheapest
    assert price(cure.words).price_on(CARD) <= USABLE


def test_a_cure_moves_no_more_experts_than_it_must():
    load, files, price = failed_launch("glm-4.5-air-01")
    room = USABLE * 3 // 4
    cure = next(cures(files, load.args, price, lambda found: found.price_on(CARD) <= room))
    *others, flag, blocks = cure.words
    one_fewer = price([*others, flag, str(int(blocks) - 1)])
    assert flag == "--n-cpu-moe"
    assert price(cure.words).price_on(CARD) <= room < one_fewer.price_on(CARD)


def test_a_quiet_log_gives_the_same_buffers_before_the_failure():
    load, _, price = failed_launch("qwen3.8-flash-next-01")
    quiet = replace(load, buffers=[], free_mib={}, total_mib={})
    logged, inferred = (room_of(one, load.failed, price(load.args), None) for one in (load, quiet))
    assert inferred.allocated == pytest.approx(logged.allocated, abs=MIB)
    assert (logged.is_certain, inferred.is_certain) == (True, False)
    assert inferred.capacity < logged.capacity == pytest.approx(USABLE, abs=50 * MIB)
