"""The shapes at which a model calls the suite's operations, on one of the cards that serve it."""

from typing import Literal, TypeAlias

from msgspec import Struct

# The oracle holds one KV head's keys in float64, and several copies of them.
_MOST_ELEMENTS_OF_A_HEAD = 2**27


class _Tagged(Struct, frozen=True, tag=True):
    """So that a layer's parts can be sent to a worker."""


class Attention(_Tagged, frozen=True, kw_only=True):
    """One kind of layer."""

    name: str = "full"
    heads: tuple[int, int]  # query, KV
    head_size: tuple[int, int]  # K, V
    window: int | None = None
    softcap: float | None = None
    scale: float | None = None  # None for the usual one
    sinks: bool = False
    chunk: int | None = None  # a query sees only the keys of its own chunk of this many tokens
    expanded: bool = False  # from a latent cache, for a prefill: in 16 bits, and never stored

    @property
    def most_keys(self) -> int:
        return _MOST_ELEMENTS_OF_A_HEAD // max(self.head_size)


class Convolution(_Tagged, frozen=True, kw_only=True):
    heads: int
    width: int
    taps: int


class Indexer(_Tagged, frozen=True, kw_only=True):
    """Every card holds all of its heads."""

    heads: int
    head_size: int
    k: int
    ratios: tuple[int, ...]
    candidates: tuple[int, int] | None = None  # blocks in the pool, entries in a block
    caches: tuple[Literal["mxfp4", "fp8"], ...] = ("mxfp4",)  # that engines keep its keys in
    # DeepSeek V3.2 has "first-halves" and GLM-5 "first-pairs". Both come with fp8 and LayerNorm.
    rotary: Literal["last-pairs", "first-pairs", "first-halves"] = "last-pairs"
    page_size: int | None = None  # the model's, unless the indexer's contract leaves that out

    @property
    def most_tokens(self) -> int:
        """The oracle holds every head's scores."""
        return _MOST_ELEMENTS_OF_A_HEAD // 4 // max(self.head_size, self.heads)


class Formats(Struct, frozen=True, kw_only=True):
    """Of a matmul's operands, by the names of `Quantized`. None is the model's 16-bit type."""

    weights: str | None = None
    activations: str | None = None
    static: bool = False  # the checkpoint gives the activations' scale, or NVFP4's global one
    power_of_two: bool = False  # whether fp32 scales are powers of two


class Linear(_Tagged, frozen=True, kw_only=True):
    """Projections that engines fuse, such as Q, K and V, are one."""

    name: str
    n: int
    k: int
    formats: Formats = Formats()
    bias: bool = False
    fp32_out: bool = False
    batch: int = 1  # above 1, a 16-bit matrix for each head


class Activation(_Tagged, frozen=True, kw_only=True):
    """Of a gate and an up projection, each of this width. The last three are those of `Glu`."""

    name: str
    width: int
    function: Literal["silu", "gelu-tanh", "gelu"] = "silu"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None


class Router(_Tagged, frozen=True, kw_only=True):
    name: str = "route"
    experts: int
    chosen: int
    score: Literal["softmax", "sigmoid", "sqrt-softplus"] = "softmax"
    bias: bool = False
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    fp32_logits: bool = False


class Experts(_Tagged, frozen=True, kw_only=True):
    name: str = "experts"
    experts: int
    local: int  # on this card: fewer where an expert's width cannot be shared out
    chosen: int
    hidden: int
    width: int
    formats: Formats = Formats()
    bias: bool = False
    alpha: float = 1.0  # these three are those of `Glu`
    beta: float = 0.0
    limit: float | None = None


class Latent(_Tagged, frozen=True, kw_only=True):
    """Attention over keys that all heads share. It is dense unless it has a window or a `k`."""

    name: str = "latent"
    heads: int
    key_size: int = 576  # the value is its first 512 columns
    scale: float
    formats: tuple[str, ...] = ("plain",)  # that engines keep its cache in; see `fp8_cache`
    window: int | None = None  # recent keys, which are the first source
    k: int | None = None  # the most entries that a row reads besides
    ratio: int = 1  # tokens for each of those entries
    sinks: bool = False

    @property
    def is_sparse(self) -> bool:
        return bool(self.window or self.k)


class Delta(_Tagged, frozen=True, kw_only=True):
    """The gated delta rule, and the convolution before it, which has SiLU and no bias."""

    name: str = "delta"
    heads: tuple[int, int]  # key, value
    head_size: tuple[int, int]  # key, value
    taps: int = 4
    state_dtype: str = "bfloat16"

    @property
    def channels(self) -> int:
        return 2 * self.heads[0] * self.head_size[0] + self.heads[1] * self.head_size[1]


class Rope(_Tagged, frozen=True, kw_only=True):
    name: str = "rope"
    heads: tuple[int, int]  # of q and k; 0 for no k
    head_size: int
    columns: int  # that turn, from `offset` on
    offset: int = 0
    interleaved: bool = False
    inverse: bool = False


class Norm(_Tagged, frozen=True, kw_only=True):
    name: str
    size: int
    heads: int = 1  # rows for each token
    eps: float
    weight_offset: float = 0.0
    residual: bool = False
    centered: bool = False  # a LayerNorm, with a bias


class GatedNorm(_Tagged, frozen=True, kw_only=True):
    """An RMS norm of each head, times a function of a gate."""

    name: str = "gated-norm"
    heads: int
    size: int
    eps: float
    function: Literal["silu", "sigmoid"] = "silu"


class Gate(_Tagged, frozen=True, kw_only=True):
    """addend + sigmoid(gate) * x, for rows of this width."""

    name: str
    width: int
    gate_width: int  # `width`, 1 for one gate a row, or 0 for none
    adds: bool


Part: TypeAlias = (
    Attention
    | Convolution
    | Indexer
    | Linear
    | Activation
    | Router
    | Experts
    | Latent
    | Delta
    | Rope
    | Norm
    | GatedNorm
    | Gate
)


class Layer(Struct, frozen=True, kw_only=True):
    """The attention or the feed-forward half of a block, or the head."""

    kind: str
    count: int = 1  # of such layers; 0 if only the block that drafts tokens has it
    parts: tuple[Part, ...]  # in the order of a step, each named for its role


class Shapes(Struct, frozen=True, kw_only=True):
    """Each list holds a shape once, under a name that is unique there and fit for a case's id."""

    name: str = ""  # fit for a case's id
    digest: str = ""  # of its configuration's files, or of its GGUF's header
    dtype: str = "bfloat16"
    fp8_cache: bool = False  # engines then hand some attention kernels fp8 queries too
    page_size: int | None = None  # tokens in a page of each cache; None leaves it to the cases
    max_len: int
    layers: tuple[Layer, ...] = ()  # whose parts the lists below gather
    attention: tuple[Attention, ...] = ()
    convolutions: tuple[Convolution, ...] = ()
    indexer: Indexer | None = None
    linears: tuple[Linear, ...] = ()
    routers: tuple[Router, ...] = ()
    experts: tuple[Experts, ...] = ()
    latent: tuple[Latent, ...] = ()
    delta: tuple[Delta, ...] = ()
    ropes: tuple[Rope, ...] = ()
    norms: tuple[Norm, ...] = ()
    activations: tuple[Activation, ...] = ()
    gated_norms: tuple[GatedNorm, ...] = ()
    gates: tuple[Gate, ...] = ()
    vocabulary: int = 0  # the width of the logits that are sampled; 0 if the file does not say
    untested: tuple[str, ...] = ()  # what the model needs besides
