"""The records of all operations. Each family of the protocol keeps its own in a folder here."""

import importlib
from typing import Any

import pytest

from infercts.protocol import FAMILIES, SUBJECT_OF
from suite.common.operation import Operation

OPERATIONS: dict[str, Operation[Any]] = {
    operation.name: operation
    for subject in FAMILIES
    for operation in importlib.import_module(f"suite.{subject}.operations").OPERATIONS
}


def parameter(name: str, operation: Operation[Any], value: object, *markers: str) -> Any:
    """The operation and a value, as a parameter that has the marker of the operation's subject."""
    marks = [getattr(pytest.mark, marker) for marker in (SUBJECT_OF[operation.name], *markers)]
    return pytest.param(operation, value, id=name, marks=marks)
