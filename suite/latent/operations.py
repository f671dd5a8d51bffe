"""The records of dense latent attention, sparse attention and the merge."""

from suite.common.operation import LARGE_POOL, SMALL_POOL, Operation, one_step
from suite.latent import axes, models, perf
from suite.latent.case import DenseCase, SparseCase, draw_dense, draw_sparse
from suite.latent.merge import MergeCase, MergeStep, draw_merge, draw_parts
from suite.latent.problem import DenseProblem, SparseProblem
from suite.latent.step import DenseStep, SparseStep

_DECODE = DenseCase(requests=((1, 600),) * 3, heads=16, pattern="normal").under(*LARGE_POOL)
_DENSE_UNIT_TEST = DenseCase(requests=((1, 523), (1, 37)), pattern="normal", scale=576**-0.5)

DENSE = Operation(
    name="latent_attention",
    problem=DenseProblem,
    steps=one_step(DenseStep),
    typical=DenseCase(requests=((1, 200), (1, 33))),
    axes=axes.DENSE,
    crossing=axes.DENSE_CROSSING,
    ragged=lambda case: case.but(heads=5),
    draw=draw_dense,
    compile_shapes={
        "latent decode, 16 heads": _DECODE.under(*SMALL_POOL),
        "latent decode, 128 heads, over 2 GiB": _DECODE.but(heads=128),
        # https://github.com/vllm-project/vllm/pull/54013
        "latent verify, fp8 cache, pages of 16": _DECODE.but(
            requests=((4, 600),) * 2, fp8=True, page_size=16
        ),
    },
    workloads=perf.DENSE,
    of_model=models.dense_cases,
    workloads_of_model=models.dense_workloads,
    unit_tests=[
        _DENSE_UNIT_TEST,
        _DENSE_UNIT_TEST.but(heads=128, lse=True),
        _DENSE_UNIT_TEST.but(requests=((2, 300), (2, 77)), fp8=True),
    ],
)

_V4 = SparseCase(lengths=(128,), second=(512,), tokens=128, heads=64, format="v4", sinks=True)
_V4 = _V4.but(pattern="normal").under(*LARGE_POOL)
_V32 = _V4.but(lengths=(2048,), second=None, tokens=32, heads=128, format="v32", sinks=False)
_SPARSE_UNIT_TEST = SparseCase(lengths=(128, 128), pattern="normal", beyond="negative")

SPARSE = Operation(
    name="sparse_attention",
    problem=SparseProblem,
    steps=one_step(SparseStep),
    typical=SparseCase(lengths=(130, 65, 1, 0), units=24),
    axes=axes.SPARSE,
    crossing=axes.SPARSE_CROSSING,
    ragged=lambda case: case.but(heads=5, k=max(case.lengths) + 3),
    draw=draw_sparse,
    compile_shapes={
        "sparse v4": _V4.under(*SMALL_POOL),
        "sparse v4, one row, over 2 GiB": _V4.but(tokens=1),
        "sparse v32": _V32,
        "sparse plain, 16 heads": _V32.but(format="plain", heads=16),
    },
    workloads=perf.SPARSE,
    of_model=models.sparse_cases,
    workloads_of_model=models.sparse_workloads,
    unit_tests=[
        _SPARSE_UNIT_TEST.but(second=(256, 100), sinks=True, heads=64),
        _SPARSE_UNIT_TEST.but(format="v32", lse=True),
        _SPARSE_UNIT_TEST.but(format="plain", lengths=(256, 90)),
    ],
)

MERGE = Operation(
    name="merge_attention",
    problem=draw_parts,
    steps=one_step(MergeStep),
    typical=MergeCase(tokens=17),
    axes=axes.MERGE,
    crossing=axes.MERGE_CROSSING,
    ragged=lambda case: case.but(head_size=72),
    draw=draw_merge,
    compile_shapes={"merge": MergeCase(tokens=256, heads=16, lse=True).under()},
    workloads=perf.MERGE,
    of_model=models.merge_cases,
    unit_tests=[MergeCase(tokens=256, heads=8, pattern="normal", lse=True)],
)
OPERATIONS = [DENSE, SPARSE, MERGE]
