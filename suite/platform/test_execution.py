"""Atomics, far addresses, graphs, and the same bits from the same launch."""

import pytest
import torch

from infercts.harness.cases.booking import NoRoom
from infercts.harness.cases.checks import assert_identical
from infercts.harness.cases.memory import Guarded
from infercts.results.records import Outcome
from suite.common.drawing import Draws

pytestmark = [pytest.mark.platform, pytest.mark.silicon]

_BINS = 16


def programs_that_fill(rig):
    return 4 * rig.target.compute_units if rig.machine.card else 8


def test_atomics_lose_nothing(rig, probes):
    programs = programs_that_fill(rig)
    values = (
        Draws(rig.seed).uniform(-60, 60, programs * probes.BLOCK // _BINS, _BINS).round().float()
    )
    values[:, 0] = -values[:, 0].abs() - 1  # negative floats order the other way round as integers
    with torch.device(rig.device):
        counts, sums = torch.zeros(_BINS, dtype=torch.int32), torch.zeros(_BINS)
        maxima, winners = torch.full((_BINS,), -torch.inf), counts.new_zeros(1 + programs)
    tickets = counts.new_zeros(values.shape)
    arguments = values.to(rig.device), counts, sums, maxima, tickets, winners
    probes.contend[(programs,)](*arguments, _BINS, probes.BLOCK)
    in_order = torch.arange(len(values), dtype=torch.int32)[:, None].expand(-1, _BINS)
    assert_identical("sorted tickets", tickets.cpu().sort(0).values, in_order)
    assert_identical("sums", sums.cpu(), values.double().sum(0).float())
    assert_identical("maxima", maxima.cpu(), values.amax(0))
    assert (winners[1:].nonzero().flatten() + 1).tolist() == winners[:1].tolist()


def test_stores_before_a_release_are_seen_after_it(rig, probes):
    programs, draws = programs_that_fill(rig), Draws(rig.seed)
    parts = torch.zeros(programs, probes.BLOCK, dtype=torch.int32, device=rig.device)
    card = rig.machine.card
    is_cdna = card is not None and card.target.arch.startswith("gfx9")
    for _ in range(10):
        values = draws.bytes(0, 256, *parts.shape).int()
        arrivals, total = parts.new_zeros(1), parts.new_zeros(probes.BLOCK)
        arguments = values.to(rig.device), parts, arrivals, total
        probes.hand_over[(programs,)](*arguments, programs, probes.BLOCK, is_cdna)
        assert_identical("total", total.cpu(), values.sum(0).int())


def test_addresses_past_4_gib(rig, probes):
    """Past 8 GiB too, on a card with memory to spare."""
    is_large = rig.machine.card and torch.cuda.mem_get_info()[0] > 32 * 2**30
    top = 2**33 if is_large else 2**32
    try:
        memory = rig.when_there_is_room(lambda: Guarded(top + 64, rig.device, 0, sparse=True))
    except NoRoom as shortage:
        rig.skip(Outcome.SKIPPED, str(shortage))
    pool = memory.view(torch.uint8, [top + 64], [1])
    # Were an offset cut to 31 or 32 bits, it would meet another.
    places = sorted({base + step for base in (0, 2**31, 2**32, top) for step in (0, 1, 17, 63)})
    places = [*places, 2**31 - 1, 2**32 - 1, 2**32 - 2, 2**31 - 2][:16]
    offsets = torch.tensor(places, device=rig.device)
    first, second = torch.arange(1, 33, dtype=torch.uint8, device=rig.device).view(2, 16)
    pool[offsets], old = first, torch.zeros_like(first)
    probes.exchange[(1,)](pool, offsets, second, old, 16)
    assert old.tolist() == first.tolist()
    assert [int(pool[place]) for place in places] == second.tolist()
    rig.figures["GiB addressed"] = top / 2**30


def test_graph_replays_in_order_on_new_contents(rig, probes):
    x, total = torch.zeros(2, probes.BLOCK, dtype=torch.int32, device=rig.device)

    def step():
        probes.accumulate[(1,)](x, total, probes.BLOCK)
        x.add_(1)
        probes.accumulate[(1,)](x, total, probes.BLOCK)

    step()
    graph, draws = torch.cuda.CUDAGraph(), Draws(rig.seed)
    with torch.cuda.graph(graph):
        step()
    want = total.cpu()
    assert_identical("total after the capture, which must run nothing", want, torch.ones_like(want))
    for _ in range(5):
        contents = draws.bytes(0, 256, probes.BLOCK).int()
        x.copy_(contents)
        graph.replay()
        want = 2 * (2 * want + contents) + contents + 1
    assert_identical("total", total.cpu(), want)


def test_repeated_launches_give_the_same_bits(rig, probes):
    """Every program has the same input too, so a bad compute unit stands out."""
    programs, steps = programs_that_fill(rig), 4
    one = (Draws(rig.seed).normal(2, 1, steps, 64, 128) / 4).bfloat16().to(rig.device)
    a, b = one.repeat(1, programs, 1, 1, 1)
    first = None
    for _ in range(50 if rig.machine.card else 2):
        scores, out = torch.full((2, programs, 64, 64), torch.nan, device=rig.device)
        probes.multiply[(programs,)](a, b, scores, steps, num_stages=3)
        probes.soften[(programs,)](scores, out)
        first = out[0].clone() if first is None else first
        assert_identical("out", out, first.expand_as(out))
    assert torch.allclose(first.sum(1), torch.ones(64, device=rig.device))
