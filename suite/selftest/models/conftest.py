from functools import partial

import pytest

from infercts.models import read_model
from suite.selftest.models.configs import write_config


@pytest.fixture
def config(tmp_path):
    return partial(write_config, tmp_path / "my model")


@pytest.fixture
def model(config):
    return lambda fields, **options: read_model(config(**fields), **options)
