"""ggml's graph allocator: best fit in one buffer a device, each tensor freed after its last use."""

from bisect import bisect
from collections import defaultdict

from infercts.memory.graph.nodes import Tensor
from infercts.memory.launch import HOST
from infercts.memory.model import DEVICE_ALIGNMENT, HOST_ALIGNMENT


class Arena:
    def __init__(self) -> None:
        self.size = 0  # the high-water mark, which is what the log prints
        self.most_live = 0  # what it would be without holes
        self._live = self._top = 0
        self._starts: list[int] = []  # of the holes below the top, in order
        self._sizes: list[int] = []

    def take(self, size: int) -> int:
        self._live += size
        if self._live > self.most_live:
            self.most_live = self._live
        best, best_size = -1, self._top
        for index, hole in enumerate(self._sizes):
            if size <= hole <= best_size:
                best, best_size = index, hole
        if best < 0:
            self._top += size
            self.size = max(self.size, self._top)
            return self._top - size
        offset = self._starts[best]
        if best_size == size:
            del self._starts[best], self._sizes[best]
        else:
            self._starts[best] += size
            self._sizes[best] -= size
        return offset

    def give_back(self, offset: int, size: int) -> None:
        self._live -= size
        starts, sizes = self._starts, self._sizes
        index = bisect(starts, offset)
        if index and starts[index - 1] + sizes[index - 1] == offset:
            index -= 1
            offset, size = starts.pop(index), size + sizes.pop(index)
        if offset + size == self._top:
            self._top = offset
        elif index < len(starts) and starts[index] == offset + size:
            starts[index], sizes[index] = offset, sizes[index] + size
        else:
            starts.insert(index, offset)
            sizes.insert(index, size)


def allocate(order: list[Tensor]) -> dict[int, Arena]:
    for time, node in enumerate(order):
        for source in node.inputs:
            (source.base or source).last_use = time
    arenas: dict[int, Arena] = defaultdict(Arena)
    taken: dict[Tensor, tuple[Arena, int, int]] = {}
    for time, node in enumerate(order):
        size, inputs = node.size, node.inputs
        if node.reuses_input:
            for source in inputs:
                is_spent = source.last_use == time and source.size == size and not source.kept
                if is_spent and source in taken:
                    taken[node], size = taken.pop(source), 0
                    break
        if size:
            if (device := node.device) is None or device == HOST:
                arena, size = arenas[HOST], size + -size % HOST_ALIGNMENT
            else:
                size += node.device_extra
                arena, size = arenas[device], size + -size % DEVICE_ALIGNMENT
            taken[node] = arena, arena.take(size), size
        for source in inputs:
            source = source.base or source
            if source.last_use == time and source in taken and not source.kept:
                arena, offset, size = taken.pop(source)
                arena.give_back(offset, size)
    return arenas
