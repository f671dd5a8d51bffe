"""Drives a backend's operations at serving shapes, so that their kernels can be built.

A kernel's code depends on types, head sizes, page sizes and the kind of step, and not on the length
of a context. So contexts are short, except where a planner chooses by them. Nothing is checked.
"""

from types import SimpleNamespace

import torch

from infercts.backends import load_backend
from infercts.harness.cases.stage import Stage
from infercts.protocol import Condition
from suite.attention import step as attention
from suite.attention.case import AttentionCase
from suite.attention.problem import Problem as AttentionProblem
from suite.batching import int32
from suite.indexer import step as indexer
from suite.indexer import writers
from suite.indexer.case import IndexerCase
from suite.indexer.problem import Problem as IndexerProblem
from suite.sconv import step as sconv
from suite.sconv.case import SconvCase

# AMD's compiler specialises on storage below 2 GiB.
SMALL_POOL = frozenset({Condition.STRIDED_CACHE})
LARGE_POOL = SMALL_POOL | {Condition.HUGE_OFFSETS}

_DECODE = AttentionCase(requests=((1, 600),) * 3, heads=(32, 8), pattern="noise")
_PREFILL = _DECODE.but(requests=((256, 256), (40, 100)), heads=(8, 2))
_LATENT = _DECODE.but(heads=(16, 1), head_size=(576, 512))
ATTENTION = {
    "decode": (_DECODE, SMALL_POOL),
    "decode, over 2 GiB": (_DECODE, LARGE_POOL),
    "decode, 64 segments": (_DECODE.but(splits=64), LARGE_POOL),
    "decode, fp8 cache": (_DECODE.but(fp8=True), LARGE_POOL),
    "decode, 64, fp16, window, sinks": (
        _DECODE.but(heads=(64, 8), head_size=64, dtype="float16", window=128, sinks=True),
        SMALL_POOL,
    ),
    "decode, 256, softcap": (_DECODE.but(heads=(8, 4), head_size=256, softcap=50.0), LARGE_POOL),
    "decode, 192/128": (_DECODE.but(heads=(64, 4), head_size=(192, 128)), LARGE_POOL),
    "decode, 576/512": (_LATENT, LARGE_POOL),
    # https://github.com/vllm-project/vllm/pull/54013
    "decode, 576/512, fp8 cache": (_LATENT.but(fp8=True), LARGE_POOL),
    "verify": (_DECODE.but(requests=((8, 600),) * 2, heads=(8, 1)), LARGE_POOL),
    "prefill": (_PREFILL, LARGE_POOL),
    "prefill, fp16, fp8 cache": (_PREFILL.but(dtype="float16", fp8=True), SMALL_POOL),
    "prefill, 192/128": (_PREFILL.but(head_size=(192, 128)), LARGE_POOL),
    "prefill, 256": (_PREFILL.but(head_size=256), LARGE_POOL),
}

_CONVOLUTION = SconvCase(requests=((3, 9), (1, 20)), heads=8, width=512)
SCONV = {
    "4096 channels": (_CONVOLUTION, SMALL_POOL),
    "fp16, over 2 GiB": (_CONVOLUTION.but(dtype="float16"), LARGE_POOL),
}

_LOGITS = IndexerCase(requests=((1, 200), (1, 90)))
_LAYERS = IndexerCase(
    requests=((4, 2**16), (4, 100)), layers=(("source", 1), ("consumer", 1)), k=512, pool=2048
)
INDEXER = {
    "logits": (_LOGITS, SMALL_POOL),
    "logits, over 2 GiB": (_LOGITS, LARGE_POOL),
    "logits, odd strides": (_LOGITS, SMALL_POOL | {Condition.ODD_STRIDES}),
    "logits, prefill, 64 heads": (_LOGITS.but(requests=((64, 200),), heads=64), LARGE_POOL),
    "dense, ratio 2": (_LOGITS.but(layers=(("dense", 2),), k=512), LARGE_POOL),
    "two levels, 64K": (_LAYERS, LARGE_POOL),
    "two levels, prefill": (_LAYERS.but(requests=((32, 3000),)), LARGE_POOL),
}
_TOP_K = (256, 32), (2**15, 512), (2**20, 2048)  # width and k
# What a quick rehearsal builds.
_FEW = "decode", "4096 channels", "dense, ratio 2", "K store", "Q quantisation"
_TOKENS = writers.WriterCase(requests=((5, 70),), ratio=2)


def _staged(rig, operation, shapes, settle):
    """Each shape inside the operation's scope: its name, its case, and a stage for it."""
    scope = rig.loaded.scopes.get(operation)
    for name, (case, pool) in shapes.items() if scope else ():
        if rig.is_quick and name not in _FEW:
            continue
        case = settle(case, scope)
        if not case.outside(scope) and (rig.target.fp8 or not getattr(case, "fp8", False)):
            if rig.device.type == "cuda":
                torch.cuda.empty_cache()
            yield name, case, Stage(rig.loaded.allowed(operation, pool), rig.device, seed=0)


def _run(step):
    step.launch(step.plan() if hasattr(step, "plan") else None)


def _attention(rig):
    for name, case, stage in _staged(rig, "paged_attention", ATTENTION, AttentionCase.settled):
        yield name
        problem = AttentionProblem(case, 0, rig.target.fp8)
        _run(attention.Step(stage, problem, rig.backend, rig.target))


def _sconv(rig):
    for name, case, stage in _staged(rig, "sconv", SCONV, SconvCase.settled):
        yield name
        _run(sconv.Step(stage, sconv.Problem(case, 0), rig.backend))
    if "sconv_seq_metadata" in rig.loaded.scopes:
        yield "metadata"
        starts = int32([0, 2, 5]).to(rig.device)
        rig.backend.sconv_seq_metadata(starts, 2, 5, starts.new_empty(8), starts.new_empty(8), 8)


def _indexer(rig):
    def settle(case, scope):
        return case.settled(rig, scope)

    for operation in "indexer_logits", "indexer_layer":
        shapes = {name: shape for name, shape in INDEXER.items() if shape[0].operation == operation}
        for name, case, stage in _staged(rig, operation, shapes, settle):
            yield name
            _run(indexer.Step(stage, IndexerProblem(case, 0), rig.backend, rig.target))
    stores = {"K store": (_TOKENS, SMALL_POOL), "K store, over 2 GiB": (_TOKENS, LARGE_POOL)}
    for name, case, stage in _staged(rig, "indexer_k_store", stores, settle):
        yield name
        _run(writers.StoreStep(stage, writers.Vectors(case, 0, are_keys=True), rig.backend))
    queries = {"Q quantisation": (_TOKENS.but(ratio=1), SMALL_POOL)}
    for name, case, stage in _staged(rig, "indexer_q_quantize", queries, settle):
        yield name
        _run(writers.QueryStep(stage, writers.Vectors(case, 0, are_keys=False), rig.backend))
    yield from _bare_operations(rig)


def _bare_operations(rig):
    def zeros(dtype, *shape):
        return torch.zeros(shape, dtype=dtype, device=rig.device)

    if "mxfp4_quantize" in rig.loaded.scopes:
        yield "quantisation"
        x = zeros(torch.bfloat16, 64, 128)
        rig.backend.mxfp4_quantize(x, zeros(torch.uint8, 64, 64), zeros(torch.uint8, 64, 4))
    for width, k in _TOP_K if "topk" in rig.loaded.scopes and not rig.is_quick else ():
        yield f"top {k} of {width:,}"
        lengths = zeros(torch.int32, 4) + width
        rig.backend.topk(zeros(torch.float32, 4, width), lengths, zeros(torch.int32, 4, k))


SUBJECTS = {"attention": _attention, "sconv": _sconv, "indexer": _indexer}


def drive(backend_name, target, subjects, is_quick=False):
    """Yields each shape's name, and then launches it."""
    loaded = load_backend(backend_name)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rig = SimpleNamespace(
        loaded=loaded,
        backend=loaded.implementation,
        target=target,
        device=device,
        is_quick=is_quick,
    )
    for subject in subjects:
        yield from SUBJECTS[subject](rig)
