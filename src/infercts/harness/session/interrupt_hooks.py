"""An error that follows an interrupt is neither a case's failure nor the harness's."""

from collections.abc import Generator

import pytest

from infercts.harness.session import interrupts


@pytest.hookimpl(wrapper=True, tryfirst=True)
def _insisting() -> Generator[None, object, object]:
    try:
        return (yield)
    finally:
        interrupts.insist()


pytest_collection = pytest_runtestloop = _insisting
pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = _insisting
