import os

import pytest

from infercts.memory.configs import inherited


@pytest.fixture(autouse=True)
def _no_server_settings(monkeypatch, tmp_path):
    """The commands follow this machine's variables and config.ini, which a test must not."""
    for name in list(os.environ):
        if name.startswith("LLAMA_") or name.endswith("_VISIBLE_DEVICES"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "own"))
    monkeypatch.setattr(inherited, "SYSTEM_CONFIG", tmp_path / "system.ini")
