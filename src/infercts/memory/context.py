"""One llama.cpp context: its settled sizes, and the KV caches and recurrent state that follow."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from infercts.memory.architectures import CACHING_THEIR_HEADS, INDEXER_KEYS, WITHOUT_FLASH_ATTENTION
from infercts.memory.launch import Launch
from infercts.memory.shape import Layer, Shape
from infercts.memory.units import FLOAT, block_elements, bytes_of, is_quantized, round_up

CELL_STEP = 256
OVERLAPPING_RATIO = 4  # DeepSeek V4's cells of this many tokens overlap, and have an indexer
# The key and value sizes that CUDA has a flash-attention kernel for.
_FLASH_HEADS = {(size, size) for size in (40, 64, 72, 80, 96, 112, 128, 256, 512)}
_FLASH_HEADS |= {(192, 128), (320, 256), (576, 512)}


class Context(Struct, frozen=True, kw_only=True):
    blocks: range  # those that it runs
    cells: int  # of each stream
    window_cells: int
    streams: int
    slots: int
    cache_k: str
    cache_v: str
    microbatch: int = 1
    flash_attention: bool = True
    snapshots: int = 1  # copies of each slot's recurrent state
    outputs: int = 1  # the tokens of a microbatch that get logits

    def cells_of(self, layer: Layer) -> int:
        return self.window_cells if layer.windowed else self.cells


def has_flash_kernel(shape: Shape) -> bool:
    heads = {(layer.key, layer.value) for layer in shape.layer_kinds if layer.kv_heads}
    return heads <= _FLASH_HEADS


def settle(shape: Shape, launch: Launch, blocks: range, outputs: int, snapshots: int) -> Context:
    """Raises InputError where llama.cpp would refuse the launch."""
    if not (wanted := launch.context or shape.trained_context):
        raise shape.error("it gives no trained context, so -c is needed")
    streams = 1 if launch.unified else launch.slots
    cells = round_up(round_up(wanted, CELL_STEP) // streams, CELL_STEP)
    microbatch = min(launch.microbatch or launch.batch, launch.batch, wanted)
    flash = launch.flash_attention == "on"
    if launch.flash_attention == "auto":
        flash = has_flash_kernel(shape) or not launch.devices or is_quantized(launch.cache_v)
    flash &= shape.architecture not in WITHOUT_FLASH_ATTENTION
    _check_cache_types(shape, launch, flash)
    streams = streams_of(shape, blocks, launch.slots, streams)
    windowed = round_up(shape.window * (launch.slots // streams) + microbatch, CELL_STEP)
    return Context(
        blocks=blocks,
        cells=cells,
        window_cells=cells if launch.full_window else min(cells, windowed),
        streams=streams,
        slots=launch.slots,
        cache_k=launch.cache_k,
        cache_v=launch.cache_v,
        microbatch=microbatch,
        flash_attention=flash,
        snapshots=snapshots,
        outputs=min(outputs, microbatch),
    )


def streams_of(shape: Shape, blocks: range, slots: int, asked: int) -> int:
    """DeepSeek V4 gives every slot a stream, so unified slots each get the whole context."""
    return slots if shape.compressing and blocks[0] < shape.trunk else asked


def _check_cache_types(shape: Shape, launch: Launch, flash: bool) -> None:
    refusal = "llama-server refuses this launch"
    if is_quantized(launch.cache_v) and not flash:
        raise shape.error(f"{refusal}: a quantized V cache (-ctv) requires flash attention (-fa)")
    if (shape.latent or shape.compressing) and launch.cache_k != launch.cache_v:
        raise shape.error(f"{refusal}: an MLA model needs -ctk and -ctv to be the same")
    for layer in shape.layer_kinds:
        for kind, size in ((launch.cache_k, layer.key), (launch.cache_v, layer.value)):
            if layer.cached and size % block_elements(kind):
                raise shape.error(f"{refusal}: heads of {size} cannot be cached as {kind}")


def value_row(shape: Shape, context: Context, layer: Layer) -> int:
    """Without flash attention V is stored transposed, and every layer takes the widest row."""
    if shape.latent or (shape.compressing and context.blocks[0] < shape.trunk):
        return 0
    alike = [layer] if context.flash_attention else shape.layer_kinds
    return max(other.kv_heads * other.value for other in alike)


def cache_bytes(shape: Shape, context: Context, layer: Layer) -> tuple[int, int]:
    """One layer's K and V."""
    cells = context.cells_of(layer) * context.streams
    return (
        bytes_of(context.cache_k, cells * layer.kv_heads * layer.key),
        bytes_of(context.cache_v, cells * value_row(shape, context, layer)),
    )


def indexer_bytes(shape: Shape, context: Context) -> int:
    """One layer's. minimax-m3's has room for values too, though it stores none."""
    cells, keys = context.cells * context.streams, INDEXER_KEYS.get(shape.architecture, 1)
    values = shape.layers[0].value if shape.architecture == "minimax-m3" else 0
    size = bytes_of(context.cache_k, cells * keys * shape.indexer_key)
    return size + bytes_of(context.cache_v, cells * values)


def compressed_cells(context: Context, layer: Layer) -> int:
    return round_up(-(-context.cells // layer.compression), CELL_STEP)


def kv_caches(shape: Shape, context: Context, devices: Sequence[int]) -> list[Counter[int]]:
    """Bytes on each device of the full or compressed, the windowed and the indexer's cache."""
    full, windowed, indexer = Counter[int](), Counter[int](), Counter[int]()
    is_whole = shape.architecture in CACHING_THEIR_HEADS and context.blocks[0] < shape.trunk
    blocks = range(shape.blocks) if is_whole else context.blocks
    placed = Counter((shape.layers[index], devices[index]) for index in blocks)
    for (layer, device), count in placed.items():
        if layer.cached:
            cache = windowed if layer.windowed else full
            cache[device] += count * sum(cache_bytes(shape, context, layer))
        if layer.indexed:
            indexer[device] += count * indexer_bytes(shape, context)
    for layer, device in _compressed_caches(shape, context, devices):
        cells = compressed_cells(context, layer) * context.streams
        full[device] += bytes_of(context.cache_k, cells * layer.key)
        if layer.compression <= OVERLAPPING_RATIO:
            indexer[device] += bytes_of(context.cache_k, cells * shape.indexer_key)
    return [+full, +windowed, +indexer]


def _compressed_caches(
    shape: Shape, context: Context, devices: Sequence[int]
) -> Iterator[tuple[Layer, int]]:
    """Where layers share one, each device that runs any of them has a copy."""
    holders: set[int] = set()
    for index in context.blocks:
        if (layer := shape.layers[index]).compresses:
            holders.clear()
        if layer.compression and devices[index] not in holders:
            holders.add(devices[index])
            yield layer, devices[index]


def recurrent_state(shape: Shape, context: Context, devices: Sequence[int]) -> Counter[int]:
    state = Counter[int]()
    for index in context.blocks:
        layer, elements = shape.layers[index], 0
        if layer.recurrent:
            elements = shape.conv_state + shape.scan_state + layer.ngram * shape.ngram_state
        elif layer.compresses:  # keys and scores of the tokens that are yet to fill a cell
            elements = 2 * layer.compression * layer.key
            if layer.compression == OVERLAPPING_RATIO:  # twice the tokens, each twice as wide
                elements = 8 * layer.compression * (layer.key + shape.indexer_key)
        if elements:
            state[devices[index]] += FLOAT * elements * context.slots * context.snapshots
    return state
