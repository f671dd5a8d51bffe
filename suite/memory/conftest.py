import gc
import random

import pytest

from infercts.memory.logs.fixtures import fixtures_in
from suite.memory.recordings import RECORDINGS


def folder_problem(config):
    for folder in config.option.allocator_logs:
        if not folder.is_dir():
            cause = "it is no folder" if folder.exists() else "no such folder"
            return f"--allocator-logs {folder}: {cause}"
        if not fixtures_in(folder):
            return f"--allocator-logs {folder}: it holds no .yaml fixture and no .log"
    return None


def pytest_collection_modifyitems(config):
    if not hasattr(config, "workerinput") and (problem := folder_problem(config)):
        raise pytest.UsageError(problem)


def pytest_generate_tests(metafunc):
    """Makes a case of each file, for a test that takes a `recording`."""
    if "recording" not in metafunc.fixturenames:
        return
    config = metafunc.config
    # In an xdist worker, a usage error would be shown as an internal one.
    if hasattr(config, "workerinput") and (problem := folder_problem(config)):
        pytest.fail(problem, pytrace=False)
    names = {path: path.relative_to(RECORDINGS).with_suffix("") for path in fixtures_in(RECORDINGS)}
    for folder in (given.resolve() for given in config.option.allocator_logs):
        for path in fixtures_in(folder):
            names.setdefault(path, path.relative_to(folder.parent))
    metafunc.parametrize("recording", names, ids=[name.as_posix() for name in names.values()])


@pytest.fixture(autouse=True, scope="package")
def _rare_collections():
    """Graphs are many small objects, and each full collection walks all of torch's too."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    yield
    gc.set_threshold(*usual)


@pytest.fixture
def draws(request):
    """The same on every machine, for one --seed and one case."""
    return random.Random(f"{request.config.option.seed} {request.node.name}")
