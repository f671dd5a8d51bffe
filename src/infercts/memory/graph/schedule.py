"""Gives each node a device, as ggml's scheduler does, and adds the copies between devices."""

from collections.abc import Iterable

from infercts.memory.graph.nodes import Graph, Tensor
from infercts.memory.launch import HOST

_PIPELINE_COPIES = 4


def schedule(graph: Graph, pipelined: bool) -> list[Tensor]:
    """Every tensor of the compute buffers, in the order of allocation."""
    nodes = graph.nodes
    for spreads_host in (False, True):
        _spread(nodes, spreads_host)
        _spread(reversed(nodes), spreads_host)
    for constant in graph.constants:
        constant.inputs[0].device = constant.device
    splits = _split(nodes)
    order = graph.inputs + [node for copies, own in splits for node in (*copies, *own)]
    if not pipelined:
        return order
    # Each microbatch in flight has its own copy of whatever crosses between devices.
    crossing = graph.inputs + [copy for copies, _ in splits for copy in copies]
    standing = [Tensor(t.size, (), t.device) for t in crossing for _ in range(_PIPELINE_COPIES)]
    for tensor in crossing:
        tensor.size = 0
    return standing + order


def _spread(nodes: Iterable[Tensor], spreads_host: bool) -> None:
    current = None
    for node in nodes:
        device = node.device
        if device is None:
            node.device = current
        else:
            current = device if spreads_host or device != HOST else None


def _split(nodes: list[Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """Runs of nodes on one device, each with the copies that are made before it starts."""
    splits: list[tuple[list[Tensor], list[Tensor]]] = []
    made: dict[tuple[Tensor, int | None], Tensor] = {}
    copies: list[Tensor] = []
    own: list[Tensor] = []
    current, number = None, 0
    for node in nodes:
        device = node.device
        foreign = has_foreign_weight = False
        for source in node.inputs:
            if (source.base or source).device != device:
                foreign = True
                has_foreign_weight |= bool(source.shape)
        # Each copied weight starts a split, so that the previous one's room can be reused.
        if device != current or (has_foreign_weight and copies):
            copies, own, current, number = [], [], device, number + 1
            splits.append((copies, own))
        if foreign:
            inputs = list(node.inputs)
            for position, source in enumerate(inputs):
                if (source.base or source).device != device:
                    if (source, device) not in made:
                        made[source, device] = copy = Tensor(source.size, (source,), device)
                        copy.device_extra = source.device_extra if source.shape else 0
                        copies.append(copy)
                    inputs[position] = made[source, device]
            node.inputs = inputs
        node.split = number
        own.append(node)
        if node.fuses and device != HOST and node.fuses[0].split == number:
            own.append(Tensor(0, [held for step in node.fuses for held in step.inputs], device))
    return splits
