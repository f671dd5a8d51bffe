"""The state of one microbatch while its graph is built, and the steps that all layers share."""

from infercts.memory.context import Context
from infercts.memory.graph.nodes import Graph, Tensor
from infercts.memory.launch import HOST, Launch
from infercts.memory.model import Model, Placement
from infercts.memory.units import FLOAT, round_up

INDEX, LONG_INDEX = 4, 8


class Step(Graph):
    def __init__(
        self, model: Model, launch: Launch, placement: Placement, context: Context
    ) -> None:
        super().__init__(op_offload=launch.op_offload and bool(launch.devices))
        self.shape, self.launch = model.shape, launch
        self.placement, self.context = placement, context
        self.tokens = round_up(context.microbatch, context.slots)  # fewer after `only_outputs`
        self.weights = placement.outer.tensors
        self.layer = self.shape.layers[0]
        self.cache_device = HOST
        self.best_keys: Tensor | None = None  # the latest indexer's choice
        self._pinned_to: int | None = None
        self._rope_factors: list[Tensor] = []
        self._shared: dict[str, Tensor] = {}

    def enter(self, index: int) -> None:
        self.weights, self.layer = self.placement.blocks[index].tensors, self.shape.layers[index]
        device = self.placement.layer_devices[index]
        outer = self.placement.outer.tensors
        names = f"rope_freqs.{device}", f"rope_factors_long.{device}"
        self._rope_factors = [outer[name] for name in names if name in outer]
        self.cache_device = device if self.launch.cache_on_device else HOST
        self._pinned_to = device if self.placement.all_layers or self.tokens < 32 else None

    def leave(self) -> None:
        self.weights, self._pinned_to = self.placement.outer.tensors, None

    def pin(self, node: Tensor) -> Tensor:
        """llama.cpp holds norms and each layer's result on that layer's device."""
        if self._pinned_to is not None:
            node.device = self._pinned_to
        return node

    def shared_input(self, name: str, size: int) -> Tensor:
        if name not in self._shared:
            self._shared[name] = self.input(size)
        return self._shared[name]

    def shared_view(self, name: str, of: Tensor, size: int) -> Tensor:
        return self._shared.setdefault(name, of.view(size))

    def floats(self, width: int) -> int:
        """Bytes of so many for each token."""
        return FLOAT * width * self.tokens

    def weight(self, name: str) -> Tensor:
        if name not in self.weights:
            raise self.shape.error(f"a block has no {name} tensor, which its others call for")
        return self.weights[name]

    def width(self, name: str) -> int:
        shape = self.weight(name).shape
        return shape[1] if len(shape) > 1 else 1

    def linear(self, name: str, x: Tensor, rows: int | None = None) -> Tensor:
        y = self.weighted(self.floats(self.width(name)), self.weight(name), rows or self.tokens, x)
        return self.scaled(y, self.weights.get(f"{name}.bias"), self.tokens)

    def norm(self, name: str, x: Tensor, size: int | None = None, heads: int = 1) -> Tensor:
        """Does nothing in a model without that weight."""
        if name not in self.weights:
            return x
        normed = self.pin(self.elementwise(x, size=size))
        normed = self.scaled(normed, self.weights[name], self.tokens * heads)
        return self.scaled(normed, self.weights.get(f"{name}.bias"), self.tokens * heads)

    def bare_norm(self, x: Tensor, size: int | None = None) -> Tensor:
        """One with no weight."""
        return self.elementwise(x, size=size)

    def rope(self, x: Tensor, size: int | None = None) -> Tensor:
        axes = 4 if self.shape.flag("rope.dimension_sections") else 1
        positions = self.shared_input("positions", INDEX * axes * self.tokens)
        return self.elementwise(x, positions, *self._rope_factors, size=size)

    def only_outputs(self, *tensors: Tensor) -> list[Tensor]:
        """Drops the tokens that get no logits."""
        tokens, self.tokens = self.tokens, self.context.outputs
        chosen = self.shared_input("outputs", INDEX * self.tokens)
        return [self.op(x.size // tokens * self.tokens, x, chosen) for x in tensors]
