"""Finds a property by its case's id, whether or not this run has collected it."""

import importlib
from functools import partial


def variants(module_path, name):
    """The function for each of its ids. A property has one parameter at most."""
    module = importlib.import_module(module_path.removesuffix(".py").replace("/", "."))
    function, case_id = getattr(module, name), f"{module_path}::{name}"
    for mark in getattr(function, "pytestmark", []):
        if mark.name == "parametrize":
            argument, values = mark.args
            return {
                f"{case_id}[{label}]": partial(function, **{argument: value})
                for label, value in zip(mark.kwargs.get("ids") or values, values, strict=True)
            }
    return {case_id: function}


def find_property(case_id):
    module_path, _, name = case_id.partition("[")[0].partition("::")
    try:
        return variants(module_path, name).get(case_id)
    except (ModuleNotFoundError, AttributeError):
        return None
