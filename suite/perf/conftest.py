import pytest

from infercts.harness.session.run import RUN
from suite.perf.shapes import WORKLOADS, of_model, subject_of


def pytest_generate_tests(metafunc):
    """A `perf` case must pass only where it has a record."""
    run, is_timed = metafunc.config.stash[RUN], "name" in metafunc.fixturenames
    named = dict(WORKLOADS)
    for model in run.models if is_timed else ():
        named |= {f"{model.name}-{name}": workload for name, workload in of_model(model)}
    parameters = []
    for name, workload in named.items():
        marks = [subject_of(workload)]
        if is_timed:
            is_held = run.is_held_to_record(f"{metafunc.definition.nodeid}[{name}]")
            marks.append(pytest.mark.unpinned if is_held else pytest.mark.advisory)
        parameters.append(pytest.param(*[name] * is_timed, workload, id=name, marks=marks))
    metafunc.parametrize(["name"] * is_timed + ["workload"], parameters)
