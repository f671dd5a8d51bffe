"""Stands in for Triton's autotuner where there is no GPU to time on."""

from collections.abc import Callable
from typing import Any


def first_config_that(suits: Callable[[Any], bool]) -> Callable[..., Any]:
    """An `Autotuner.run` that tries configs in order, until what the launch returns suits."""

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        kernel = None
        for config in tuner.prune_configs(kwargs):
            if config.pre_hook:
                config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
            kernel = tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            if suits(kernel):
                break
        return kernel

    return run
