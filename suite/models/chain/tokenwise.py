"""The links of the per-token steps."""

import math

import torch

from infercts import Activation, Gating, Glu, Norm, Rotation
from infercts.harness.cases.checks import assert_identical, assert_within
from reference import tokenwise as oracle
from suite.common.batching import int32
from suite.models.chain.values import Derived
from suite.tokenwise.checks import judge_filter


def _gains(chain, role, size, offset=0.0):
    return chain.given(role, (chain.draws.uniform(0.5, 1.5, size) - offset).to(chain.dtype))


class Residual:
    """Each layer's first norm adds to it in place. The sums are exact, so the host can follow."""

    def __init__(self, chain, width):
        self.stream = chain.given("residual", chain.normal(chain.tokens, width), writable=True)
        self.so_far = self.stream.before

    def add(self, x):
        before = self.so_far
        self.so_far = Derived(lambda a, b: (a.float() + b.float()).to(a.dtype), (before, x))
        return before


def norm(chain, part, x, residual=None, out=None):
    if part is None:
        return x if out is None else chain.copy(x, out)
    out = out or chain.rows(part.name, x.width)
    shaped = [it.heads(part.heads) if part.heads > 1 else it for it in (x, out)]
    before = residual and residual.add(x)
    after = residual and residual.so_far

    def judge(x, stream, weight, got, _, before, expected):
        answer = oracle.add_rms_norm(x, before, weight, part.eps, weight_offset=part.weight_offset)
        used = assert_within("out", got, *answer)
        if residual and after is residual.so_far:  # no later norm overwrote it
            assert_identical("residual", stream, expected)
        return used

    uses = {"residual": residual, "per-head": part.heads > 1, "weight-offset": part.weight_offset}
    chain.call(
        *(part.name, "add_rms_norm", chain.needs(uses, {"heads": part.heads, "width": part.size})),
        *(shaped[0], residual and residual.stream),
        *(_gains(chain, "gains", part.size, part.weight_offset), shaped[1]),
        Norm(eps=part.eps, weight_offset=part.weight_offset),
        judge=judge,
        known=(before, after),
    )
    return out


def rope(chain, part, q, k=None, into=(None, None)):
    """It works in place, so it gets copies of q [T, H, D] and k, and its judge the originals."""
    copies = [
        x and chain.copy(x, own or chain.output("turned", *x.before.shape))
        for x, own in zip((q, k), into, strict=True)
    ]
    if part is None:
        return copies
    turning = {"interleaved": part.interleaved, "offset": part.offset, "inverse": part.inverse}

    def judge(q, k, positions, table, _, *originals):
        roundings = chain.roundings("rope")
        return max(
            assert_within(
                name, got, *oracle.rope(x, table[positions], **turning, roundings=roundings)
            )
            for name, got, x in zip("qk", (q, k), originals, strict=True)
            if x is not None
        )

    uses = turning | {"halves": not part.interleaved, "no-keys": not k}
    sizes = {"heads": part.heads[0], "kv_heads": part.heads[1] or 1, "columns": part.columns}
    chain.call(
        *(part.name, "rope", chain.needs(uses, sizes, head_size=part.head_size)),
        *(*copies, chain.positions, rotary_table(chain, part.columns), Rotation(**turning)),
        judge=judge,
        known=(q, k),
    )
    return copies


def rotary_table(chain, columns):
    angles = chain.draws.uniform(-math.pi, math.pi, max(chain.lengths), columns // 2)
    return chain.given("cos_sin", torch.cat([angles.cos(), angles.sin()], 1).to(chain.dtype))


def activation(chain, part, x):
    if part is None:
        return x
    out, glu = chain.rows(part.name, part.width), Glu(part.alpha, part.beta, part.limit)

    def judge(x, got, _):
        rules = {**vars(glu), "roundings": chain.roundings("gated_activation")}
        return assert_within("out", got, *oracle.gated_activation(x, part.function, **rules))

    curve = "gpt-oss-glu" if part.beta else "clamped-glu" if part.limit else part.function
    needs = chain.needs({curve: True}, {"width": part.width})
    settings = Activation(function=part.function, glu=glu)
    chain.call(part.name, "gated_activation", needs, x, out, settings, judge=judge)
    return out


def gated_norm(chain, part, x, gate):
    out = chain.rows(part.name, x.width)

    def judge(x, gate, weight, got, *_):
        answer = oracle.gated_norm(x, gate, weight, part.eps, function=part.function)
        return assert_within("out", got, *answer)

    needs = chain.needs({part.function: True}, {"heads": part.heads, "width": part.size})
    chain.call(
        *(part.name, "gated_norm", needs, x.heads(part.heads), gate.heads(part.heads)),
        *(_gains(chain, "gains", part.size), out.heads(part.heads)),
        *(Norm(eps=part.eps), Gating(function=part.function)),
        judge=judge,
    )
    return out


def gated_add(chain, part, x, gate, addend=None):
    out = chain.rows(part.name, part.width)

    def judge(x, gate, addend, got):
        return assert_within("out", got, *oracle.gated_add(x, gate, addend))

    kind = {0: "no-gate", 1: "row-gate"}.get(part.gate_width, "element-gate")
    needs = chain.needs({kind: True, "addend": addend}, {"width": part.width})
    chain.call(part.name, "gated_add", needs, x, gate, addend, out, judge=judge)
    return out


def filter_logits(chain, x):
    """A bias for each token of the vocabulary tells the head's repeated rows apart."""
    bias = chain.given("logit bias", chain.normal(x.width, dtype=torch.float32))
    logits = chain.rows("logits", x.width, dtype=torch.float32)
    chain.glue(lambda x, bias, out: torch.add(x, bias, out=out), x, bias, logits)
    k = chain.given("k", int32([(50, 1, 300, 20)[n % 4] for n in range(chain.tokens)]))
    k.initial.clamp_(max=x.width)
    p = chain.given("p", chain.draws.uniform(0.5, 0.95, chain.tokens).float())

    def judge(got, k, p, x, bias):
        judge_filter(got, x.float() + bias, k, p)

    needs = chain.needs({"top-k": True, "top-p": True}, {"width": x.width}, dtype="float32")
    chain.call("filter", "top_k_top_p", needs, logits, k, p, judge=judge, known=(x, bias))
