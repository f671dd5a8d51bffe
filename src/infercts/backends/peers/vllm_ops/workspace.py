"""vLLM's process-wide scratch, which its top-k and its indexer layers draw on."""

import torch

from infercts.backends.peers.library import entry

_MODULE = "vllm.v1.worker.workspace"


def ensure_workspace(device: torch.device) -> None:
    if not entry(f"{_MODULE}.is_workspace_manager_initialized")():
        entry(f"{_MODULE}.init_workspace_manager")(device)
