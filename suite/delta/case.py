"""What describes a case of either operation, and how one is drawn."""

from typing import Literal

from infercts.protocol import Needs
from suite.common.batching import Requests
from suite.common.case import ServingCase
from suite.common.drawing import DTYPES, draw_serving, inside

Kind = Literal["decode", "verify", "prefill"]
KINDS = ("prefill", "verify", "decode")
HEAD_SIZES = (128, (96, 192), (64, 32))
_MOST_INTERPRETED_TILES = 150
_USUAL_VERIFY = 4


class SlotCase(ServingCase, frozen=True, kw_only=True):
    """A request's cached tokens say whether a prefill has a state, and how many were accepted."""

    requests: Requests
    step: Kind | None = None  # None leaves it to the backend's scope, as for the dtype
    then: tuple[Kind, ...] = ()  # later steps of the same requests, on the state that is left
    drafts: int = 0  # at least; a request has a slot, or a column, for each and one more
    dropped: tuple[int, ...] = ()  # requests that have tokens, and slot 0
    dtype: str | None = None
    far: Literal["state", "inputs", "out"] = "state"  # what reaches huge offsets
    first_slot: int = 0

    def settled(self, context):
        step, requests = self.step, self.requests
        if step is None:
            step = next((kind for kind in KINDS if kind not in context.scope.without), KINDS[0])
            requests = cut_for(step, requests)
        dtype = self.dtype or inside(DTYPES, context.scope.dtypes)[0]
        return self.but(step=step, requests=requests, dtype=dtype)

    @property
    def slots(self):
        """Of each request."""
        verified = [new for new, _ in self.requests if self.step == "verify"]
        return max(self.drafts + 1, 1 + ("verify" in self.then), *verified)

    @property
    def pool(self):
        """Its slots. So many keep a slot's stride below 2^31, where a 32-bit product can wrap."""
        return max(len(self.requests) * self.slots + 5, 16)

    @property
    def tokens(self):
        return sum(new for new, _ in self.requests)

    def features(self, uses):
        uses = {kind: kind in (self.step, *self.then) for kind in KINDS} | uses
        uses["empty-requests"] = any(not new for new, _ in self.requests)
        return super().features(uses | {"padding": self.dropped})


class RuleCase(SlotCase, frozen=True, kw_only=True):
    heads: tuple[int, int] = (2, 4)  # of keys, and of values
    head_size: int | tuple[int, int] | None = None  # likewise
    half_state: bool = False  # whether the state has the model's type, or else fp32
    # None is `sparse` if any step prefills, and else `normal`.
    keys: Literal["normal", "sparse", "memory"] | None = None
    gates: Literal["usual", "extreme", "strong", "spike", "weak", "open", "closed"] = "usual"
    memories: int = 24  # the keys that the pattern `memory` uses
    gain: float = 1.0  # of the values and the first state
    scale: float | None = None
    packed: bool = False  # whether q, k and v are views of one tensor, and a and b of another
    unstored: bool = False  # whether some verified tokens have slot 0

    @property
    def dims(self):
        return self.head_size if isinstance(self.head_size, tuple) else (self.head_size,) * 2

    @property
    def cost(self):
        """The elements of its largest tensor, and its oracle's products, for `--cases`."""
        state, steps = self.heads[1] * self.dims[0] * self.dims[1], 1 + len(self.then)
        tokens = (self.tokens + len(self.requests) * steps) * steps
        return max(self.pool * state, tokens * self.heads[1] * max(self.dims)), tokens * state

    @property
    def is_large(self):
        span = 32 if self.step == "prefill" else 2
        tiles = sum(-(-new // span) + 1 for new, _ in self.requests) * (1 + len(self.then))
        return tiles * self.heads[1] * -(-self.dims[1] // 128) > _MOST_INTERPRETED_TILES

    def settled(self, context):
        case = super().settled(context)
        usual = "sparse" if "prefill" in (case.step, *case.then) else "normal"
        head_size = self.head_size or inside(HEAD_SIZES, context.scope.head_sizes)[0]
        return case.but(head_size=head_size, keys=self.keys or usual)

    @property
    def needs(self):
        key_heads, heads = self.heads
        sizes = {"heads": heads, "key_heads": key_heads, "group": heads // key_heads}
        features = self.features({"16-bit-state": self.half_state})
        return Needs(features, self.dtype, self.head_size, sizes=sizes | {"slots": self.slots})


class ConvCase(SlotCase, frozen=True, kw_only=True):
    channels: int = 320
    taps: int = 4
    extreme: bool = False  # whether x spans the type's range
    gain: float = 1.0  # of the weights
    # None turns these three on, if the backend's scope has them.
    bias: bool | None = None
    silu: bool | None = None
    channels_last: bool | None = None  # whether a column of the state is contiguous, or a channel

    @property
    def cost(self):
        steps = 1 + len(self.then)
        inputs = (self.tokens + len(self.requests) * steps) * steps * self.channels
        return max(self.pool * self.channels * (self.taps + self.slots), inputs), inputs * self.taps

    @property
    def is_large(self):
        tiles = (self.tokens / 16 + len(self.requests)) * (1 + len(self.then))
        return tiles * -(-self.channels // 256) > _MOST_INTERPRETED_TILES

    def settled(self, context):
        switches = [
            name for name in ("bias", "silu", "channels_last") if getattr(self, name) is None
        ]
        allowed = {name: name.replace("_", "-") not in context.scope.without for name in switches}
        return super().settled(context).but(**allowed)

    @property
    def needs(self):
        uses = {"bias": self.bias, "silu": self.silu, "channels-last": self.channels_last}
        sizes = {"channels": self.channels, "taps": self.taps}
        return Needs(self.features(uses), self.dtype, sizes=sizes)


def cut_for(step, requests, slots=_USUAL_VERIFY):
    """With no more new tokens than this kind of step takes."""
    if step == "prefill":
        return requests
    most = slots if step == "verify" else 1
    counts = [new and (new - 1) % most + 1 for new, _ in requests]
    return tuple((n, end - new + n) for n, (new, end) in zip(counts, requests, strict=True))


def _draw_steps(choose, scope):
    kinds = [kind for kind in KINDS[::-1] if kind not in scope.without] or list(KINDS)
    step = choose(kinds)
    counts = [choose([1, 2, 3, 4, 17, 63, 65, 100]) for _ in range(choose([1, 2, 3, 5]))]
    return {
        "step": step,
        "requests": cut_for(step, tuple((n, n + choose([0, 1, 2, 3])) for n in counts)),
        "then": tuple(choose(kinds) for _ in range(choose([0, 0, 1, 2]))),
        "drafts": choose([0, 1, 3]),
        "dtype": inside(DTYPES, scope.dtypes)[0],
        **draw_serving(choose, scope),
    }


def draw_rule(choose, context):
    """`choose` picks from a list, whose simplest option comes first. Draws share few builds."""
    scope = context.scope
    return RuleCase(
        **_draw_steps(choose, scope),
        heads=choose([(1, 1), (1, 2), (2, 2), (2, 4), (1, 3)]),
        head_size=inside(HEAD_SIZES, scope.head_sizes)[0],
        half_state="16-bit-state" not in scope.without and choose([False, True]),
        keys=choose([None, None, "memory"]),
        gates=choose(["usual", "usual", "extreme", "strong", "weak", "open"]),
        scale=choose([None, 1.0, 0.25]),
        packed=choose([False, True]),
    )


def draw_convolution(choose, context):
    return ConvCase(
        **_draw_steps(choose, context.scope),
        channels=choose([16, 64, 272, 528]),
        extreme=choose([False, True]),
    )
