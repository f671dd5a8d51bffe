"""Makes torch answer as it would beside the target's card, since wrappers choose tiles by that."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from infercts.targets import Target


def _properties(target: Target) -> SimpleNamespace:
    number = target.arch.removeprefix("sm_").removeprefix("gfx")
    major, minor = (number[:-2], number[-2]) if target.is_amd else (number[:-1], number[-1])
    return SimpleNamespace(
        name=target.description,
        major=int(major),
        minor=int(minor, 16),
        gcnArchName=target.arch,
        multi_processor_count=target.compute_units,
        warp_size=target.warp_size,
        shared_memory_per_block=target.shared_memory_bytes if target.is_amd else 48 * 1024,
        shared_memory_per_block_optin=target.shared_memory_bytes,
        shared_memory_per_multiprocessor=target.shared_memory_bytes + 1024 * (not target.is_amd),
    )


class _OnTheHost(TorchFunctionMode):
    """Tensors that are asked for on a GPU are made on the CPU, and say that they are on one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        if func == torch.Tensor.cuda:
            return args[0]
        if func == torch.Tensor.to:
            args = [_host(x) for x in args]
        return func(*args, **{name: _host(x) for name, x in (kwargs or {}).items()})


def _host(value: Any) -> Any:
    is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_gpu else value


@contextmanager
def faking_device(target: Target) -> Iterator[None]:
    card = _properties(target)
    answers: dict[str, Any] = {
        "get_device_properties": lambda device=None: card,
        "get_device_capability": lambda device=None: (card.major, card.minor),
        "get_device_name": lambda device=None: card.name,
    }
    with ExitStack() as stack:
        if torch.cuda.is_available():
            torch.cuda.current_device()  # starts CUDA, which must see the real card
        else:
            answers |= {"current_device": lambda: 0, "device": lambda device: nullcontext()}
            stack.enter_context(_OnTheHost())
        stack.enter_context(patch.multiple(torch.cuda, **answers))
        hip = (torch.version.hip or "7.0.0") if target.is_amd else None
        stack.enter_context(patch.object(torch.version, "hip", hip))
        yield
