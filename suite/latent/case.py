"""What describes a case of dense or of sparse latent attention, and how one is drawn."""

from typing import Literal

from infercts.protocol import Condition, Limit, Needs
from suite.common.batching import Requests
from suite.common.case import ServingCase
from suite.common.drawing import draw_serving, inside

LONGEST_VERIFY = 16  # a longer query is a prefill
KEY_SIZES = (576, 512)
FORMATS = ("v4", "v32", "plain")
_OWN_KEY_SIZES = {"v4": (512,), "v32": (576,), "plain": KEY_SIZES}
_PAGE_SIZES = (64, 16, 32, 48, 128, 256)
_HEADS = (16, 8, 32, 64, 128)
_MOST_INTERPRETED_KEYS, _MOST_INTERPRETED_ROWS = 1500, 600


def _first_allowed(scope, size, options):
    limit = scope.sizes.get(size, Limit())
    options = [*options, *(x for x in limit.one_of or () if x >= min(options))]
    return next((x for x in options if limit.allows(x, [limit.when])), options[0])


class LatentCase(ServingCase, frozen=True, kw_only=True):
    """What both operations have."""

    pattern: str = "landmarks"  # see suite.latent.patterns
    # None leaves these three to the backend's scope.
    heads: int | None = None
    head_size: int | None = None
    page_size: int | None = None
    fp8: bool = False  # of a plain cache
    scale: float | None = None
    sinks: bool = False
    lse: bool = False
    splits: int | None = None  # None for the backend's own policy
    units: int | None = None  # compute units to plan for, in place of the target's
    far: Literal["cache", "second cache", "q", "out", "lse"] = "cache"  # what reaches huge offsets
    first_page: int = 0

    def __post_init__(self):
        if self.sinks and self.lse:
            raise ValueError("a case cannot have both sinks and lse")

    def settled(self, context):
        scope = context.scope
        return self.but(
            heads=self.heads or _first_allowed(scope, "heads", _HEADS),
            head_size=self.head_size or inside(KEY_SIZES, scope.head_sizes)[0],
            page_size=self.page_size or inside(_PAGE_SIZES, scope.page_sizes)[0],
        )

    def unavailable_on(self, target):
        return f"{target.arch} has no fp8" if self.fp8 and target.fp8 is None else None

    def _needs(self, uses, sizes, formats=()):
        uses |= {"fp8-cache": self.fp8, "sinks": self.sinks, "lse": self.lse}
        sizes |= {"heads": self.heads}
        return Needs(
            self.features(uses), "bfloat16", self.head_size, self.page_size, formats, sizes
        )


class DenseCase(LatentCase, frozen=True, kw_only=True):
    requests: Requests
    window: int | None = None
    softcap: float | None = None

    @property
    def is_large(self):
        keys = sum(-(-new * self.heads // 64) * end for new, end in self.requests)
        rows = sum(new for new, _ in self.requests) * self.heads
        return keys > _MOST_INTERPRETED_KEYS or rows > _MOST_INTERPRETED_ROWS

    @property
    def needs(self):
        new_tokens, lengths = zip(*self.requests, strict=True)
        uses = {
            "multi-query": any(1 < new <= LONGEST_VERIFY for new in new_tokens),
            "prefill": max(new_tokens) > LONGEST_VERIFY,
            "window": self.window,
            "softcap": self.softcap,
        }
        sizes = {"requests": len(lengths), "query_len": max(new_tokens), "seq_len": max(lengths)}
        return self._needs(uses, sizes)


class SparseCase(LatentCase, frozen=True, kw_only=True):
    lengths: tuple[int, ...]  # of each row's list
    second: tuple[int, ...] | None = None  # likewise, in a second source
    tokens: int | None = None  # if more than the lengths, those rows repeat in turn
    format: Literal["plain", "v32", "v4"] | None = None
    k: int | None = None  # the lists' widths; None for a multiple of 64 that holds them
    second_k: int | None = None
    second_page_size: int | None = None
    any_scales: bool = False  # v32's are not powers of two
    holes: Literal["scattered", "leading", "trailing"] | None = None  # -1 inside the lengths
    order: Literal["any", "rising", "window"] = "any"  # of a list's slots
    beyond: Literal["keys", "negative"] = "keys"  # what a list holds past its length

    def __post_init__(self):
        super().__post_init__()
        for lengths, k in (self.lengths, self.k), (self.second or (0,), self.second_k):
            if min(lengths, default=-1) < 0 or (k is not None and max(lengths) > k):
                raise ValueError("a source needs lengths, from 0 to its k")
        if self.second and len(self.second) != len(self.lengths):
            raise ValueError("`second` needs one length for each of `lengths`")
        if self.format and self.head_size not in (None, *_OWN_KEY_SIZES[self.format]):
            raise ValueError(f"the format {self.format} has no head size {self.head_size}")
        if (self.fp8 and self.format != "plain") or (self.any_scales and self.format != "v32"):
            raise ValueError("`fp8` needs the format plain, and `any_scales` needs v32")

    def settled(self, context):
        scope = context.scope

        def width(name, lengths):
            least = -(-max(*lengths, 1) // 64) * 64
            return getattr(self, name) or _first_allowed(scope, name, range(least, least + 512, 64))

        format = self.format or inside(FORMATS, scope.formats)[0]
        sizes = _OWN_KEY_SIZES[format]
        size = next((x for x in sizes if x in (scope.head_sizes or sizes)), sizes[0])
        case = self.but(format=format, head_size=self.head_size or size, k=width("k", self.lengths))
        if self.second:
            page = self.second_page_size or _first_allowed(scope, "second_page_size", (32, 64, 2))
            case = case.but(second_k=width("second_k", self.second), second_page_size=page)
        return LatentCase.settled(case, context)

    @property
    def rows(self):
        return self.tokens or len(self.lengths)

    @property
    def sources(self):
        """Each one's lengths, k and page size."""
        both = (
            (self.lengths, self.k, self.page_size),
            (self.second, self.second_k, self.second_page_size),
        )
        return both[: 1 + bool(self.second)]

    @property
    def is_large(self):
        keys = sum(self.lengths + (self.second or ())) * self.rows / len(self.lengths)
        is_crowded = 2 * self.rows * max(self.heads, 16) > _MOST_INTERPRETED_ROWS
        return keys * -(-self.heads // 64) > _MOST_INTERPRETED_KEYS or is_crowded

    @property
    def cost(self):
        """For the limits of `--cases`: its largest tensor's elements, and the oracle's products."""
        k = self.k + (self.second_k or 0)
        pages = 16 * max(page for _, _, page in self.sources)
        keys = max(self.rows * self.heads, len(self.lengths) * k, pages)
        return max(
            keys * self.head_size, self.rows * k
        ), self.rows * k * self.heads * self.head_size

    @property
    def needs(self):
        uses = {"any-scales": self.any_scales, "two-sources": self.second, "holes": self.holes}
        sizes = {"key_size": self.head_size, "tokens": self.rows, "k": self.k}
        sizes |= {"second_k": self.second_k or 0, "second_page_size": self.second_page_size or 0}
        return self._needs(uses, sizes, (self.format,))


def _optional(choose, scope, feature, absent, *options):
    return absent if feature in scope.without else choose([absent, absent, *options])


def _draw_shared(choose, scope, has_sinks):
    extra = choose([None, *(["sinks"] * has_sinks), "lse"])
    serving = draw_serving(choose, scope)
    # Odd strides take three slow builds for each mix of features, and have cases of their own.
    serving["also"] = tuple(x for x in serving["also"] if x is not Condition.ODD_STRIDES)
    return {
        "pattern": choose(["landmarks", "needles", "census", "noise", "ramp"]),
        "heads": choose([None, 1, 5, 8, 20, 64]),
        "page_size": choose(inside(_PAGE_SIZES, scope.page_sizes)),
        "splits": choose([None, 1, 3]),
        "units": choose([24, 2, 7, None]),
        **({extra: True} if extra and extra not in scope.without else {}),
        **serving,
    }


def draw_dense(choose, context):
    """`choose` picks from a list, whose simplest option comes first."""
    scope, queries = context.scope, [1, 1]
    queries += [] if "multi-query" in scope.without else [2, 3, 5]
    queries += [] if "prefill" in scope.without else [17]
    contexts = choose([range(70), range(300), (0, 15, 31, 63, 64, 127, 128, 255)])
    new_tokens = [choose(queries) for _ in range(choose([1, 2, 3, 4]))]
    has_fp8 = context.target.fp8 is not None
    return DenseCase(
        requests=tuple((new, new + choose(contexts)) for new in new_tokens),
        head_size=choose(inside(KEY_SIZES, scope.head_sizes)),
        fp8=_optional(choose, scope, "fp8-cache", False, has_fp8),
        window=choose([None, None, 1, 40, 100]) if "window" in scope.opt_in else None,
        softcap=choose([None, None, 2.5]) if "softcap" in scope.opt_in else None,
        **_draw_shared(choose, scope, "sinks" in scope.opt_in),
    )


def draw_sparse(choose, context):
    scope, rows = context.scope, choose([1, 2, 3, 5])

    def lengths():
        return tuple(choose([5, 0, 1, 63, 64, 65, 128, choose(range(200))]) for _ in range(rows))

    format = choose(inside(FORMATS, scope.formats))
    has_fp8 = context.target.fp8 is not None and format == "plain"
    return SparseCase(
        lengths=lengths(),
        second=_optional(choose, scope, "two-sources", None, lengths(), lengths()),
        format=format,
        fp8=_optional(choose, scope, "fp8-cache", False, has_fp8),
        any_scales=_optional(choose, scope, "any-scales", False, format == "v32"),
        holes=_optional(choose, scope, "holes", None, "scattered", "leading", "trailing"),
        order=choose(["any", "rising", "window"]),
        beyond=choose(["keys", "negative"]),
        **_draw_shared(choose, scope, True),
    )
