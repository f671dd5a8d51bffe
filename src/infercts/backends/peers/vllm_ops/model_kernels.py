"""Reaches the kernels that vLLM keeps inside a model's package."""

import importlib.util
import sys


def without_the_model(*packages: str) -> None:
    """Importing such a package would import its whole model, and all that this depends on."""
    for name in (f"vllm.models.{package}" for package in packages):
        if name not in sys.modules and (spec := importlib.util.find_spec(name)):
            sys.modules[name] = importlib.util.module_from_spec(spec)
