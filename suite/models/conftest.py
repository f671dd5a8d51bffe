from infercts.harness.session.run import RUN
from suite.families import OPERATIONS, parameter


def _cases(config):
    return [
        parameter(f"{model.name}-{name}", operation, case)
        for model in config.stash[RUN].models
        for operation in OPERATIONS.values()
        for name, case in operation.of_model(model)
    ]


def pytest_ignore_collect(config):
    """With no parameters pytest would make one skipped case, and no run could qualify."""
    return None if _cases(config) else True


def pytest_generate_tests(metafunc):
    if "model" in metafunc.fixturenames:
        models = [model for model in metafunc.config.stash[RUN].models if model.layers]
        metafunc.parametrize("model", models, ids=lambda model: f"{model.name}-decode")
    else:
        metafunc.parametrize(["operation", "case"], _cases(metafunc.config))
