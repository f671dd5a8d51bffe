"""The shapes at which a model calls the suite's operations."""

from msgspec import Struct
from msgspec.structs import replace

from infercts.errors import InputError

# The oracle holds one KV head's keys in float64, and several copies of them.
_MOST_ELEMENTS_OF_A_HEAD = 2**27


class Attention(Struct, frozen=True, kw_only=True):
    """One kind of layer."""

    name: str = "full"
    heads: tuple[int, int]  # query, KV
    head_size: tuple[int, int]  # K, V
    window: int | None = None
    softcap: float | None = None
    scale: float | None = None  # None for the usual one
    sinks: bool = False

    @property
    def most_keys(self) -> int:
        return _MOST_ELEMENTS_OF_A_HEAD // max(self.head_size)

    def shared_by(self, cards: int) -> "Attention":
        """KV heads are replicated where there are fewer than cards."""
        query, kv = self.heads
        if query % cards or (kv % cards and cards % kv):
            raise InputError(f"--tp {cards} cannot share out {query} query and {kv} KV heads")
        return replace(self, heads=(query // cards, max(kv // cards, 1)))


class Convolution(Struct, frozen=True, kw_only=True):
    heads: int
    width: int
    taps: int


class Indexer(Struct, frozen=True, kw_only=True):
    """Every card holds all of its heads."""

    heads: int
    head_size: int
    k: int
    ratios: tuple[int, ...]
    candidates: tuple[int, int] | None = None  # blocks in the pool, entries in a block

    @property
    def most_tokens(self) -> int:
        """The oracle holds every head's scores."""
        return _MOST_ELEMENTS_OF_A_HEAD // 4 // max(self.head_size, self.heads)


class Shapes(Struct, frozen=True, kw_only=True):
    name: str = ""  # fit for a case's id
    digest: str = ""  # of its config.json, or of its GGUF's header
    dtype: str = "bfloat16"
    fp8_cache: bool = False
    max_len: int
    attention: tuple[Attention, ...] = ()
    convolutions: tuple[Convolution, ...] = ()
    indexer: Indexer | None = None
    untested: tuple[str, ...] = ()  # what the model needs besides
