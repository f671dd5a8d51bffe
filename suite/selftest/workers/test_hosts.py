"""Workers on another host, which is an sshd on loopback with a copy of the suite."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from infercts.provenance import KIT

pytestmark = [pytest.mark.selftest, pytest.mark.slow]

METADATA = "suite/sconv/test_metadata.py"


def unused_port(request):
    """Bound, so that nothing else listens there."""
    holder = socket.socket()
    request.addfinalizer(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


@pytest.fixture
def ssh_config(request, tmp_path):
    """It knows the hosts `near`, which answers, and `down`."""
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (sshd and shutil.which("ssh")):
        pytest.skip("needs OpenSSH's server and client")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(
            exist_ok=True
        )  # root's sshd needs it, and only its service makes it
    key, ports = tmp_path / "key", {name: unused_port(request) for name in ("near", "down")}
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    settings = f"ListenAddress=127.0.0.1:{ports['near']} HostKey={key} AuthorizedKeysFile={key}.pub"
    settings += " StrictModes=no PidFile=none PasswordAuthentication=no UsePAM=no"
    options = [f"-o{setting}" for setting in settings.split()]
    log = tmp_path / "sshd.log"
    with subprocess.Popen([sshd, "-D", "-f", os.devnull, "-E", log, *options]) as server:
        try:
            while not (log.exists() and "listening" in log.read_text()):
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)
            (tmp_path / "ssh_config").write_text(
                "".join(f"Host {name}\nPort {port}\n" for name, port in ports.items())
                + f"Host *\nHostName 127.0.0.1\nIdentityFile {key}\nIdentitiesOnly yes\n"
                f"BatchMode yes\nStrictHostKeyChecking no\nUserKnownHostsFile {tmp_path}/known\n"
            )
            yield tmp_path / "ssh_config"
        finally:
            server.terminate()


@pytest.fixture
def remote(ssh_config, tmp_path):
    """Gives the --tx of a host whose suite is installed in tmp_path/there, as a wheel has it."""
    package = tmp_path / "there" / "infercts"
    ignore = shutil.ignore_patterns("__pycache__", "_kit")
    shutil.copytree(Path(sys.modules["infercts"].__file__).parent, package, ignore=ignore)
    for folder in "suite", "reference", "fixtures":
        shutil.copytree(KIT / folder, package / "_kit" / folder, ignore=ignore)
    for file in "conftest.py", "pyproject.toml":
        shutil.copy(KIT / file, package / "_kit")
    python = f"env PYTHONPATH={package.parent} {sys.executable}"
    spec = f"ssh_config={ssh_config}//python={python}//env:TRITON_INTERPRET=1"
    return lambda host: f"--tx=ssh={getpass.getuser()}@{host}//{spec}"


def test_remote_worker_reports_its_own_stack_and_is_replaced(qualify, remote, tmp_path):
    backend = "--backend=suite.selftest.backends.harmful:CrashesOverSsh"
    workers = "--tx=popen", remote("near") + "//env:SWITCH=there", remote("down"), "--dist=each"
    cases = [KIT / f"{METADATA}::test_metadata[{name}]" for name in ("8x1", "500x1")]
    finished, result = qualify(backend, "--", *cases, *workers, SSH_CONNECTION="")

    stacks = [result["stack"], *result["other_stacks"]]
    switches = {stack["host"]: stack["switches"]["SWITCH"] for stack in stacks}
    assert switches == {None: None, "near": "there"}, finished.stdout
    ran = {case["id"].partition("[")[2]: case for case in result["cases"]}
    crashed = ran["8x1]"]
    assert (crashed["outcome"], stacks[crashed.get("stack", 0)]["host"]) == ("crashed", "near")
    assert ran["500x1]"]["outcome"] == "passed"
    assert crashed["rerun"].startswith("SWITCH=there ")
    assert f"{getpass.getuser()}@" not in json.dumps(result)
    assert [problem.partition(":")[0] for problem in result["problems"]] == [
        "no worker can start on down"
    ]
    assert not list((tmp_path / "there").rglob("__pycache__"))


def test_host_with_another_suite_runs_nothing(qualify, remote, tmp_path):
    with (tmp_path / "there/infercts/_kit/reference/attention.py").open("a") as file:
        file.write("TANH_ERROR = 1\n")
    finished, result = qualify("--", remote("near"))
    assert (finished.returncode, result["cases"]) == (10, [])
    assert result["problems"] == [
        "the suite on near differs from this one in reference/attention.py"
    ]
