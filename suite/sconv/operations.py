"""The records of the short convolution and its metadata."""

from msgspec import structs

from suite.common.batching import cut_to
from suite.common.operation import LARGE_POOL, SMALL_POOL, Operation, one_step
from suite.sconv import axes
from suite.sconv.case import SconvCase, draw_case
from suite.sconv.metadata import MetadataCase, MetadataStep, draw_metadata_case
from suite.sconv.perf import convolution_workload, metadata_workload
from suite.sconv.problem import Problem
from suite.sconv.step import SconvStep

_MODEL_STEPS = {
    "decode": [(1, 1), (1, 2), (1, 101), (4, 1030)],
    "mixed": [(1, 9), (300, 300), (70, 200)],
}
_UNIT_TEST_STEPS = ((1, 9), (1, 30)), ((21, 21), (3, 17), (9, 50))
_WIDE = SconvCase(requests=((3, 9), (1, 20)), heads=8, width=512)


def _streams(model):
    for stream in model.convolutions:
        yield f"sconv-{stream.heads}x{stream.width}", structs.asdict(stream)


def _cases_of(model):
    fields = {"dtype": model.dtype, "silu": False, "residual": True}
    for name, sizes in _streams(model):
        fields["page_size"] = model.page_size and max(model.page_size, sizes["taps"])
        for step, requests in _MODEL_STEPS.items():
            yield (
                f"{name}-{step}",
                SconvCase(requests=cut_to(model.max_len, requests), **sizes, **fields),
            )


def _workloads_of(model):
    for name, sizes in _streams(model):
        for requests, new in (64, 1), (1, min(8192, model.max_len)):
            yield f"{name}-{requests}x{new}", convolution_workload(requests, new, **sizes)


def _metadata_of(model):
    if model.convolutions:
        yield "sconv-metadata", MetadataCase(lengths=(1, 4, min(8192, model.max_len), 1))


SCONV = Operation(
    name="sconv",
    problem=Problem,
    steps=one_step(SconvStep),
    typical=SconvCase(requests=((1, 9), (11, 11), (2, 3), (6, 23))),
    axes=axes.AXES,
    crossing=axes.CROSSING,
    ragged=lambda case: case.but(heads=3, width=100),
    draw=draw_case,
    compile_shapes={
        "4096 channels": _WIDE.under(*SMALL_POOL),
        "fp16, over 2 GiB": _WIDE.but(dtype="float16").under(*LARGE_POOL),
    },
    workloads={
        "sconv-1x1": convolution_workload(1, 1),
        "sconv-64x1": convolution_workload(64, 1, sm90=0.2),
        "sconv-1x8192": convolution_workload(1, 8192, sm90=0.7),
    },
    of_model=_cases_of,
    workloads_of_model=_workloads_of,
    unit_tests=[
        SconvCase(requests=requests, silu=extras, residual=extras)
        for requests in _UNIT_TEST_STEPS
        for extras in (False, True)
    ],
)
METADATA = Operation(
    name="sconv_seq_metadata",
    problem=lambda case, *_: case,
    steps=one_step(MetadataStep),
    typical=MetadataCase(lengths=(2, 0, 5, 1), padding=3),
    axes=axes.METADATA_AXES,
    crossing=axes.METADATA_CROSSING,
    draw=draw_metadata_case,
    compile_shapes={"metadata": MetadataCase(lengths=(2, 3)).under()},
    workloads={
        "metadata-8x1": metadata_workload(*[1] * 8),
        "metadata-ragged": metadata_workload(517, 1, 1, 33, 1, 128),
        "metadata-500x1": metadata_workload(*[1] * 500, sm90=0.2),
        "metadata-1x2048": metadata_workload(2048, sm90=0.2),
    },
    of_model=_metadata_of,
    unit_tests=[MetadataCase(lengths=tuple(new for new, _ in step)) for step in _UNIT_TEST_STEPS],
)
OPERATIONS = [METADATA, SCONV]
