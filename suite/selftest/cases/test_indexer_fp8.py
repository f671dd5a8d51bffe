"""The fp8 indexer's oracle against `transformers`, and its bounds against Hopper's accumulator."""

from types import SimpleNamespace

import pytest
import torch

from infercts import IndexerQueries, PageLayout, Scope
from infercts.backends import builtin, plain
from infercts.errors import InputError
from infercts.results.records import Outcome
from infercts.targets import target_named
from reference import indexer, indexer_fp8
from suite.common.case import Context
from suite.common.drawing import Draws
from suite.common.operation import check
from suite.indexer import test_fp8 as cases
from suite.indexer.operations import K_STORE, LOGITS, Q_QUANTIZE
from suite.indexer.problem import Problem
from suite.indexer.vectors import Vectors
from suite.naming import named

pytestmark = pytest.mark.selftest

each_type = pytest.mark.parametrize("target", ["sm90", "cdna3"])


def context_on(target):
    return Context(None, Scope(), target_named(target))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind", "rotary"),
    [
        ("deepseek_v32", "DeepseekV32Indexer", "first-halves"),
        ("glm_moe_dsa", "GlmMoeDsaIndexer", "first-pairs"),
    ],
)
def test_scores_equal_those_of_transformers(monkeypatch, model, kind, rotary):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    monkeypatch.setattr(module, "prepare_indexer_keys", lambda k, *_: k, raising=False)
    monkeypatch.setattr(module, "select_indexer_tokens", lambda scores, *_: scores, raising=False)
    sizes = {"index_n_heads": 4, "index_head_dim": 128, "qk_rope_head_dim": 64, "index_topk": 2}
    layer = getattr(module, kind)(SimpleNamespace(hidden_size=24, q_lora_rank=24, **sizes), 0)
    draws = Draws(0)
    for parameter in layer.requires_grad_(False).parameters():
        parameter.copy_(draws.normal(*parameter.shape))
    x, table = draws.normal(9, 24).float(), draws.normal(9, 64)
    turns = [half.float().repeat(1, 2)[None] for half in table.chunk(2, -1)]
    want = layer(x[None], x[None], turns, None)[0]

    def middle(x, table, **norm):
        return sum(indexer.prepared(x.double(), table, rotary=rotary, for_fp8=True, **norm)) / 2

    norm = {"norm": layer.k_norm.weight.double(), "bias": layer.k_norm.bias.double(), "eps": 1e-6}
    q, k = middle(layer.wq_b(x).view(9, 4, 128), table[:, None]), middle(layer.wk(x), table, **norm)
    got = indexer.logits(q, layer.weights_proj(x).double() * (4 * 128) ** -0.5, k)
    assert (got - want).abs().max() < 2**-8 * want.abs().max()  # the middle is half a rounding off


@pytest.mark.parametrize("fp8", ["e4m3fn", "e4m3fnuz"])
def test_codes_equal_torchs(fp8):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    x = x[x.abs() <= indexer_fp8.LIMITS[fp8]]
    want = x.to(getattr(torch, f"float8_{fp8}")).double()
    assert torch.equal(indexer_fp8.decode(indexer_fp8.encode(x.double(), fp8), fp8), want)


@each_type
@pytest.mark.parametrize("turns", ["last-pairs", "first-halves"])
def test_most_elements_have_one_right_code(target, turns):
    context = context_on(target)
    keys = Vectors(cases.KEYS.but(turns=turns).settled(context), 0, context)
    assert (keys.values == keys.leeway[0]).double().mean() > 0.85


def dot_on_hopper(q, k):
    """Each instruction cuts its 32 products and the sum so far to 13 bits below the largest."""

    def cut(x, largest):
        step = (largest.clamp(min=2.0**-100).log2().floor() - 13).exp2()
        return (x / step).trunc() * step

    total = torch.zeros(*q.shape[:2], len(k), 1, dtype=torch.float64)
    for products in (q[:, :, None] * k).split(32, -1):
        terms = torch.cat([total, products], -1)
        total = cut(terms, terms.abs().amax(-1, keepdim=True)).sum(-1, keepdim=True)
        total = cut(total, total.abs())
    return total[..., 0]


@pytest.mark.parametrize("pattern", ["noise", "exact", "wide", "extremes", "rounded"])
def test_short_accumulator_is_exact_on_the_lattice_and_else_within_the_bound(pattern):
    context = context_on("sm90")
    case = cases.DECODE.but(requests=((2, 100),), pattern=pattern).settled(context)
    (layer,) = Problem(case, 0, context).layers
    ((q, _, weights),), ((k, scales),) = layer.queries, layer.keys
    dots = dot_on_hopper(*(indexer_fp8.decode(codes, "e4m3fn") for codes in (q, k)))
    got = (weights.double()[:, None] @ dots.relu())[:, 0] * indexer_fp8.scale_values(scales).T
    error = (got - layer.logits).abs()
    assert (error <= layer.bound).all()
    assert bool((error > 1e-12 * layer.logits.abs()).any()) == (pattern == "rounded")
    if pattern != "rounded":
        assert (layer.bound <= 0.02 * layer.logits.abs())[layer.logits != 0].double().mean() > 0.9


@named(
    "operation_and_case",
    {
        "keys": (K_STORE, cases.KEYS.but(turns="first-pairs", layout="preshuffled")),
        "queries": (Q_QUANTIZE, cases.QUERIES),
        "logits": (LOGITS, cases.DECODE.but(requests=((1, 70),), pattern="extremes")),
    },
)
@pytest.mark.parametrize("backend", ["torch", "builtin"])
def test_cdna3_gets_its_own_fp8_type(rig_with, backend, operation_and_case):
    rig = rig_with(backend)
    if rig.machine.card:
        pytest.skip("a card has one fp8 type")
    rig.target = target_named("cdna3")
    check(rig, *operation_and_case)
    assert rig.backend.called


def test_backend_that_does_not_opt_in_gets_only_mxfp4(rig_with):
    rig = rig_with("torch")
    rig.setup.backend.scopes[K_STORE.name] = Scope(without=("graph",))
    rig.backend = SimpleNamespace(indexer_k_store=lambda *given: plain.indexer_k_store(*given))
    check(rig, K_STORE, K_STORE.typical)
    with pytest.raises(pytest.skip.Exception, match="does not opt in to fp8-cache"):
        check(rig, K_STORE, cases.KEYS)
    assert rig.skipped_as is Outcome.NOT_APPLICABLE
    with pytest.raises(pytest.skip.Exception, match="indexer_k_store does not opt in"):
        cases.test_recall(rig)


def store(entry_bytes=132, fp8="e4m3fn", width=64, **form):
    k, slots = torch.zeros(2, 128).bfloat16(), torch.arange(2)
    cache, layout = torch.zeros(1, 64, entry_bytes).byte(), PageLayout("natural", 32, fp8)
    table = torch.zeros(2, width)
    builtin.indexer_k_store(k, slots, table, k[0], 1e-6, cache, layout, slots, 1, **form)


def quantize(dtype, scales):
    q, weights = torch.zeros(2, 4, 128).bfloat16(), torch.zeros(2, 4)
    out = IndexerQueries(q.to(dtype), scales, weights)
    builtin.indexer_q_quantize(q, torch.arange(2), torch.zeros(2, 64), weights, 1.0, out)


_MISTAKES = {
    "a head of 128 takes 132": lambda: store(68),
    "fp8 must be None": lambda: store(fp8="e5m2"),
    "rotary must be one of": lambda: store(rotary="neox"),
    "needs fp8, and this is MXFP4": lambda: store(68, None, rotary="first-pairs"),
    "must be a power of two, not 48": lambda: store(width=48, rotary="first-halves"),
    "norm_bias has head size = 64": lambda: store(norm_bias=torch.zeros(64)),
    "scales must be None": lambda: quantize(torch.float8_e4m3fn, torch.zeros(2, 4, 4).byte()),
    "MXFP4, which needs scales": lambda: quantize(torch.uint8, None),
}


@pytest.mark.parametrize("message", _MISTAKES)
def test_builtin_names_a_mistake(message):
    with pytest.raises(InputError, match=message):
        _MISTAKES[message]()
