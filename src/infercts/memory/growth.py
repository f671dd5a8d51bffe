"""What llama-server adds to the host's memory while it serves, which no line of its load shows."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from infercts.memory.context import Context, kv_caches, recurrent_state
from infercts.memory.launch import HOST, Launch
from infercts.memory.shape import Shape
from infercts.memory.units import MIB


class Growth(Struct, frozen=True):
    prompt_cache: int = 0
    checkpoint: int = 0  # the size of one
    per_slot: int = 0
    slots: int = 1

    @classmethod
    def of(cls, launch: Launch, contexts: Sequence[tuple[Shape, Context]]) -> "Growth":
        """`contexts` are the target's, and then any draft's."""
        parts = [_one_checkpoint(shape, context, launch) for shape, context in contexts]
        checkpoint = sum(parts) if parts[0] and not launch.embeddings else 0
        states = sum(_state(shape, context) for shape, context in contexts)
        prompt_cache = launch.prompt_cache_mib * MIB if states else 0
        if prompt_cache < 0:  # with no limit on its size, it keeps one context's worth of tokens
            prompt_cache = states + checkpoint * launch.checkpoints * launch.slots
        return cls(prompt_cache, checkpoint, launch.checkpoints, launch.slots)

    @property
    def checkpoints(self) -> int:
        """Each request adds some, however short it is, so any long chat fills its slot's list."""
        return self.checkpoint * self.per_slot * self.slots

    @property
    def total(self) -> int:
        return self.prompt_cache + self.checkpoints


def _one_checkpoint(shape: Shape, context: Context, launch: Launch) -> int:
    """The part of a slot's state that cannot be rolled back: recurrent state, and the window."""
    window = 0 if launch.full_window else min(shape.window, context.cells)
    one_slot = replace(context, cells=0, window_cells=window, streams=1, slots=1, snapshots=1)
    return _state(shape, one_slot)


def _state(shape: Shape, context: Context) -> int:
    on_host = [HOST] * shape.blocks
    parts = *kv_caches(shape, context, on_host), recurrent_state(shape, context, on_host)
    return sum(part.total() for part in parts)
