from infercts.harness.session.run import RUN
from suite.models.cases import cases_of


def _cases(config):
    return [case for model in config.stash[RUN].models for case in cases_of(model)]


def pytest_ignore_collect(config):
    """With no parameters pytest would make one skipped case, and no run could qualify."""
    return None if _cases(config) else True


def pytest_generate_tests(metafunc):
    metafunc.parametrize("check", _cases(metafunc.config))
