"""Builds the kernels behind a backend's operations for one target. Run as a process of its own.

python -m suite.platform.builds BACKEND TARGET REPORT_FILE
"""

import sys
from pathlib import Path

import msgspec
import torch

from infercts.backends import load_backend
from infercts.harness.launches import compiling_for
from infercts.harness.stage import SERVING, Stage
from infercts.protocol import Condition
from infercts.targets import target_named
from suite.attention import step as attention
from suite.attention.case import AttentionCase
from suite.attention.problem import Problem
from suite.sconv import step as sconv
from suite.sconv.case import SconvCase

DECODE = AttentionCase(requests=((1, 100),), heads=(8, 2), splits=16)
CONVOLUTION = SconvCase(requests=((3, 9),))


class Build(msgspec.Struct):
    kernel: str
    shared_bytes: int


def launch_operations(backend, target, device, decode=DECODE):
    """Each operation that the backend has, once, on a serving shape. Nothing is checked."""
    kernels, scopes = backend.implementation, backend.scopes

    def stage_for(operation):
        # A real pool would only add to the memory that this takes.
        return Stage(backend.allowed(operation, SERVING - {Condition.HUGE_OFFSETS}), device, seed=0)

    if scope := scopes.get("paged_attention"):
        problem = Problem(decode.settled(scope), 0, target.fp8)
        step = attention.Step(stage_for("paged_attention"), problem, kernels, target)
        step.launch(step.plan())
    if scope := scopes.get("sconv"):
        problem = sconv.Problem(CONVOLUTION.settled(scope), 0)
        sconv.Step(stage_for("sconv"), problem, kernels).launch(None)
    if "sconv_seq_metadata" in scopes:
        starts = torch.tensor([0, 2, 5], dtype=torch.int32, device=device)
        kernels.sconv_seq_metadata(starts, 2, 5, starts.new_empty(8), starts.new_empty(8), 8)


def build_all(backend, target, decodes=(DECODE,)):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with compiling_for(target) as built:
        for decode in decodes:
            launch_operations(backend, target, device, decode)
    return [Build(kernel.name, kernel.metadata.shared) for kernel in built]


if __name__ == "__main__":
    backend_name, target_name, report_file = sys.argv[1:]
    builds = build_all(load_backend(backend_name), target_named(target_name))
    Path(report_file).write_bytes(msgspec.json.encode(builds))
