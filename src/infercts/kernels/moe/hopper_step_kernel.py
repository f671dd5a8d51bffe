# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, var-annotated"
"""One step of `multiply_in_turn` in each format: a group of warps adds one stage to its sums.

The sums are a tuple of one or two tensors, for a slot's first tokens and for those after them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from infercts.kernels.moe.fp4_kernel import E4M3_HEADROOM, nibbles_of


@gluon.jit
def _tokens(buffers, stage, sums, N: gl.constexpr):
    """The part of a stage that belongs to sums[N]."""
    START: gl.constexpr = N * sums[0].shape[1]
    IS_EXTRA: gl.constexpr = buffers[0].shape[1] == START
    return (
        buffers[1 if IS_EXTRA else 0].index(stage).slice(0 if IS_EXTRA else START, sums[N].shape[1])
    )


@gluon.jit
def _own(buffer, sums, GROUP: gl.constexpr):
    return buffer.slice(GROUP * sums[0].shape[0], sums[0].shape[0])


@gluon.jit
def _weights(ring, stage, sums, GROUP: gl.constexpr):
    tile = ring.weights.index(stage).reshape([2 * sums[0].shape[0], ring.weights.shape[5]])
    return _own(tile, sums, GROUP)


@gluon.jit
def _finished(pending):
    done = hopper.warpgroup_mma_wait(0, deps=pending)
    return (done,) if len(pending) == 1 else (done[0], done[1])


@gluon.jit
def add_plain(sums, ring, stage, GROUP: gl.constexpr):
    w, pending = _weights(ring, stage, sums, GROUP), ()
    for n in gl.static_range(len(sums)):
        a = _tokens(ring.tokens, stage, sums, n).permute((1, 0))
        pending += (hopper.warpgroup_mma(w, a, sums[n], is_async=True),)
    sums = _finished(pending)
    mbarrier.arrive(ring.empty.index(stage))
    return sums


@gluon.jit
def add_fp8(sums, ring, stage, GROUP: gl.constexpr):
    """Each 128 columns have their own scales, and reach the sum in fp32."""
    w, pending, scales, result = _weights(ring, stage, sums, GROUP), (), (), ()
    for n in gl.static_range(len(sums)):
        a, unused = _tokens(ring.tokens, stage, sums, n).permute((1, 0)), gl.zeros_like(sums[n])
        pending += (hopper.warpgroup_mma(w, a, unused, use_acc=False, is_async=True),)
    of_rows = _own(ring.weight_scales.index(stage), sums, GROUP)
    for n in gl.static_range(len(sums)):
        of_tokens = _tokens(ring.token_scales, stage, sums, n)
        scales += (
            of_rows.load(gl.SliceLayout(1, sums[n].type.layout))[:, None],
            of_tokens.load(gl.SliceLayout(0, sums[n].type.layout))[None, :],
        )
    products = _finished(pending)
    mbarrier.arrive(ring.empty.index(stage))
    for n in gl.static_range(len(sums)):
        result += (sums[n] + products[n] * scales[2 * n] * scales[2 * n + 1],)
    return result


# A lane has 8 neighbouring words of each row that it multiplies.
_WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [8, 0], [64, 0]],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[128, 32],
    )
)


@gluon.jit
def _quarters(words):
    """[rows, 32] as four of [rows, 4 lanes, 2 words]."""
    even, odd = gl.split(words.reshape(words.shape[0], 4, 2, 2, 2).permute(0, 1, 4, 2, 3))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return first, second, third, fourth


@gluon.jit
def _raised_scales(sums, ring, stage, GROUP: gl.constexpr, BLOCK: gl.constexpr):
    """For each word, as `raised_scales` makes them."""
    ROWS: gl.constexpr = gl.SliceLayout(1, _WORDS)
    group = (gl.arange(0, 32, gl.SliceLayout(0, _WORDS)) // (BLOCK // 4))[None, :]
    word = _own(ring.weight_scales.index(stage * (32 // BLOCK)), sums, GROUP).load(ROWS)[:, None]
    if BLOCK == 16:
        second = _own(ring.weight_scales.index(stage * 2 + 1), sums, GROUP).load(ROWS)[:, None]
        bits = (gl.where(group < 4, word, second) >> group % 4 * 8 & 255).to(gl.uint16)
        exact = (bits << 4).to(gl.bfloat16, bitcast=True).to(gl.float32) * 2.0**120
        scales = (exact * 2.0 ** (126 - E4M3_HEADROOM)).to(gl.bfloat16)
    else:
        scales = ((word >> group * 8 & 255).to(gl.uint16) + 126 << 7).to(gl.bfloat16, bitcast=True)
    return scales


@gluon.jit
def add_fp4(sums, ring, stage, GROUP: gl.constexpr, BLOCK: gl.constexpr):
    """Unpacks 32 columns at a time, in the order of `source_column`."""
    words = _quarters(_weights(ring, stage, sums, GROUP).load(_WORDS))
    scales = _quarters(_raised_scales(sums, ring, stage, GROUP, BLOCK))
    pending = sums
    for quarter in gl.static_range(4):
        nibbles = nibbles_of(words[quarter], scales[quarter], True)
        weights, before, pending = nibbles.permute(0, 3, 4, 1, 2).reshape(128, 32), pending, ()
        for n in gl.static_range(len(sums)):
            w = gl.convert_layout(weights, gl.DotOperandLayout(0, sums[n].type.layout, 2), True)
            a = _tokens(ring.tokens, stage, sums, n).slice(32 * quarter, 32, 1).permute((1, 0))
            pending += (hopper.warpgroup_mma(w, a, before[n], is_async=True),)
        if quarter == 1 and sums[0].shape[1] > 64:  # wide sums leave registers for half a step
            pending = _finished(pending)
    sums = _finished(pending)
    mbarrier.arrive(ring.empty.index(stage))
    return sums
