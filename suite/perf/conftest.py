from infercts.harness.session.run import RUN
from suite.families import OPERATIONS, parameter


def pytest_generate_tests(metafunc):
    """A `perf` case must pass only where it has a record."""
    run, is_timed = metafunc.config.stash[RUN], metafunc.definition.get_closest_marker("perf")
    parameters = []
    for operation in OPERATIONS.values():
        workloads = dict(operation.workloads)
        for model in run.models if is_timed or metafunc.config.option.command == "bench" else ():
            workloads |= {
                f"{model.name}-{x}": load for x, load in operation.workloads_of_model(model)
            }
        for name, workload in workloads.items():
            has_record = run.is_held_to_record(f"{metafunc.definition.nodeid}[{name}]")
            markers = ["unpinned" if has_record else "advisory"] if is_timed else []
            parameters.append(parameter(name, operation, workload, *markers))
    metafunc.parametrize(["operation", "workload"], parameters)
