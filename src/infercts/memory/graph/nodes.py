"""A graph of sizes: which tensors exist, in what order, and what each is computed from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct

from infercts.memory.launch import HOST

_OFFLOAD_ROWS = 32  # from this batch size on, host weights are copied to the device to be used


# A Struct is quick to make, and each estimate makes thousands.
class Tensor(Struct, eq=False):
    size: int
    inputs: Sequence["Tensor"]
    device: int | None
    base: "Tensor | None" = None  # what it is a view of
    shape: tuple[int, ...] = ()  # only weights have one
    reuses_input: bool = False  # may overwrite an input of its size that nothing else will read
    kept: bool = False  # never freed
    device_extra: int = 0  # what it takes on a GPU beyond its size
    fuses: Sequence["Tensor"] = ()  # nodes that run as one kernel with it, whose inputs must last
    split: int = -1
    last_use: int = -1

    @classmethod
    def weight(cls, size: int, padding: int, device: int, shape: tuple[int, ...]) -> "Tensor":
        return cls(size, (), device, shape=shape, device_extra=padding)

    def view(self, size: int | None = None) -> "Tensor":
        """Nothing is computed in place over a view, and another device copies each one anew."""
        return Tensor(self.size if size is None else size, (), None, self.base or self)


class Graph:
    def __init__(self, op_offload: bool) -> None:
        self.nodes: list[Tensor] = []
        self.inputs: list[Tensor] = []
        self.constants: list[Tensor] = []
        self._op_offload = op_offload
        self._settled = 0

    def input(self, size: int) -> Tensor:
        self.inputs.append(tensor := Tensor(size, (), HOST))
        return tensor

    def constant(self, size: int) -> Tensor:
        """Filled in place, in room that is set aside before the graph starts."""
        self.inputs.append(room := Tensor(size, (), None))
        self.constants.append(node := self.elementwise(room))
        return node

    def op(self, size: int, *inputs: Tensor) -> Tensor:
        """It runs wherever its neighbours do."""
        self.nodes.append(node := Tensor(size, inputs, None))
        return node

    def elementwise(self, *inputs: Tensor, size: int | None = None) -> Tensor:
        self.nodes.append(node := Tensor(size or inputs[0].size, inputs, None))
        node.reuses_input = True
        return node

    def weighted(self, size: int, weight: Tensor, rows: int, *inputs: Tensor) -> Tensor:
        """It runs where its weight is, unless `rows` make a copy on the first GPU worthwhile."""
        device = weight.device
        if device == HOST and self._op_offload and rows >= _OFFLOAD_ROWS:
            device = 0
        self.nodes.append(node := Tensor(size, (weight, *inputs), device))
        return node

    def scaled(self, x: Tensor, weight: Tensor | None, rows: int, *inputs: Tensor) -> Tensor:
        """An elementwise step with a weight, such as a bias, where the model has that weight."""
        if weight is None:
            return x
        node = self.weighted(x.size, weight, rows)
        node.inputs, node.reuses_input = (x, weight, *inputs), True
        return node

    def store(self, cache: Tensor, *inputs: Tensor) -> None:
        self.nodes.append(Tensor(0, inputs, cache.device))
        self.settle()

    def settle(self) -> None:
        """llama.cpp adds nodes to the graph at certain points, and only those that it needs."""
        self._settled = len(self.nodes)

    @contextmanager
    def hoisted(self) -> Iterator[None]:
        """For nodes that need none of those since the last such point, and so run before them."""
        waiting = self.nodes[self._settled :]
        del self.nodes[self._settled :]
        yield
        self.settle()
        self.nodes += waiting
