"""Runs a real llama-server on loopback until its model has loaded."""

import http.client
import os
import re
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from infercts.errors import InputError
from infercts.memory.configs.inherited import config_files, inherited_flags
from infercts.memory.flags import as_server_reads, sizing_flags

_LOOPBACK = "127.0.0.1"
# These would move the server or hide its log.
_OURS = re.compile(r"-m|-v|-lv|--(model|host|port|api-prefix|ssl-.*|verbos.*|(no-)?log-.*)")
_LOADED = re.compile(rb": model loaded|all slots are idle")
_STOP_SECONDS = 10


def server_flags(words: Sequence[str]) -> list[str]:
    """With those of config.ini, which the server reads anyway, so that a fixture shows them."""
    sources = inherited_flags(config_files(os.environ), {}, [])
    inherited = as_server_reads([word for found in sources.values() for word in found])
    flags = [flag for flag in inherited if flag.setting not in ("fit", "repository")]
    flags = [flag for flag in flags + as_server_reads(words) if not _OURS.fullmatch(flag.name)]
    pinned = [] if any(flag.setting == "fit" for flag in flags) else ["--fit", "off"]
    return [word for flag in flags for word in flag.words] + pinned


def load_once(server: str, model: Path, flags: Sequence[str], log: Path, timeout: float) -> bool:
    """Writes the server's output to `log`. False if it was still loading at the timeout."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        port = probe.getsockname()[1]
    listening = ["-lv", "4", "--host", _LOOPBACK, "--port", str(port), "--offline"]
    # llama-server takes flags from these too, which the fixture would not show.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
    with log.open("ab") as output, log.open("rb") as written:
        shown = shlex.join(["llama-server", "-m", model.name, *sizing_flags(flags)])
        output.write(f"# {shown}\n".encode(errors="replace"))
        output.flush()
        try:
            process = subprocess.Popen(
                [server, "-m", model, *flags, *listening],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )
        except OSError as problem:
            raise InputError(f"cannot start {server}: {problem.strerror}") from None
        try:
            deadline, recent = time.monotonic() + timeout, b""
            while process.poll() is None and not _LOADED.search(recent) and not _is_healthy(port):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.05)
                recent = recent[-64:] + written.read()
            return True
        finally:
            _stop(process)


def _is_healthy(port: int) -> bool:
    with closing(http.client.HTTPConnection(_LOOPBACK, port, timeout=1)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The whole group, since llama-server may be a wrapper script."""
    for sent in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, sent)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
