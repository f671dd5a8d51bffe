import pytest

from infercts.harness.cases.machine import has_triton
from infercts.results.records import Outcome


@pytest.fixture
def probes(rig):
    if not has_triton():
        rig.skip(Outcome.NOT_APPLICABLE, "the stack has no Triton")
    from suite.platform import probes

    return probes
