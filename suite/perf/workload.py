"""What all workloads share. Their inputs are drawn on the card, being too large for the host."""

import torch
from msgspec import Struct

from infercts import Planning
from infercts.harness.cases.checks import Mismatch
from suite.batching import int32

_SAMPLE = 3


class Workload(Struct, frozen=True, kw_only=True):
    """One call at a serving shape.

    Each kind has an `operation`; `outside(scope)`; `work`, the fewest bytes and operations that the
    call takes; and `prepare(bench)`, which gives a launch and a check of what that returns.
    """

    @property
    def is_captured(self):
        """Whether engines put it in a graph."""
        return True


class Bench:
    """A backend, and seeded inputs on its device."""

    def __init__(self, rig, scope):
        self.rig, self.scope, self.backend, self.device = rig, scope, rig.backend, rig.device
        # Not the run's seed: a time can depend on the data, and is compared with a record.
        self._drawn = {
            "generator": torch.Generator(rig.device).manual_seed(0),
            "device": rig.device,
        }

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, **self._drawn)

    def bytes(self, low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.uint8, **self._drawn)

    def unwritten(self, *shape, dtype=torch.float32):
        """NaN, or -1."""
        size = *shape[:-1], shape[-1] * dtype.itemsize
        return torch.full(size, 0xFF, dtype=torch.uint8, device=self.device).view(dtype)

    def ints(self, values):
        return int32(values).to(self.device)

    def shuffled_table(self, lengths, page_size):
        """A block table, and its count of pages."""
        counts = [-(-length // page_size) for length in lengths]
        rows = torch.randperm(sum(counts), **self._drawn).int().split(counts)
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), sum(counts)

    def planned(self, planner, *arguments):
        if not hasattr(self.backend, planner):
            return None

        def allocate(shape, dtype):
            return torch.empty(tuple(shape), dtype=dtype, device=self.device)

        return getattr(self.backend, planner)(*arguments, Planning(self.rig.target, allocate))


def sample(count):
    """The first, the last and some between: as much as an oracle has time for."""
    return sorted({n * (count - 1) // (_SAMPLE - 1) for n in range(_SAMPLE)})


def assert_finite(name, values):
    if not values.isfinite().all():
        raise Mismatch(f"{int((~values.isfinite()).sum())} elements of {name} are not finite")
