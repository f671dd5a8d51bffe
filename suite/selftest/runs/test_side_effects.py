"""Nothing that a backend or another plugin does to the process makes a run green, or loses it."""

import json
import subprocess
import sys

import pytest
import torch

from infercts.harness.cases.isolation import IsolatedBackend, backends_settings
from infercts.results.folder import Folder
from suite.naming import named

pytestmark = pytest.mark.selftest
slow = pytest.mark.slow
ALL_PASS = dict.fromkeys(("1", "4x2", "8x1"), "passed")


@slow
@named(
    "broken",
    {
        "import-fails": ("import not_built", 2, "No module named 'not_built'"),
        "misnamed": ("paged_attn = print", 2, "`paged_attn` looks like `paged_attention`"),
        "exits": ("ctypes.CDLL(None).exit(0)", 10, "status 0 as it loaded the backend"),
        "hangs": ("time.sleep(600)", 10, "Timeout"),
        "crashes": ("ctypes.string_at(0)", 10, "(Segmentation fault) as it loaded the backend"),
    },
)
def test_backend_that_does_not_load_leaves_a_red_result(try_backend, tmp_path, broken):
    source, status, cause = broken
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "junit.xml").write_text("last night's")
    run = try_backend(source, passed_on=["--build-timeout=3"] * ("sleep" in source))
    assert (run.returncode, run.result["verdict"]) == (status, "incomplete")
    assert cause in run.result["problems"][0]
    assert cause in run.stdout
    assert "<failure" in (tmp_path / "out" / "junit.xml").read_text()
    assert (tmp_path / "out" / "earlier-1" / "junit.xml").read_text() == "last night's"


@slow
@pytest.mark.parametrize("handler", ["os._exit, 0", "time.sleep, 600"], ids=["exits", "hangs"])
def test_exit_handler_changes_nothing(try_backend, handler):
    run = try_backend(f"atexit.register({handler}); is_wrong = lambda case: case == '8x1'")
    assert (run.returncode, run.outcomes) == (1, ALL_PASS | {"8x1": "failed"})


def test_exit_in_a_case_with_no_worker_is_its_crash(try_backend):
    run = try_backend("is_wrong = lambda case: case == '8x1' and os._exit(0)")
    assert (run.returncode, run.outcomes) == (
        1,
        {"1": "passed", "8x1": "crashed", "4x2": "not-run"},
    )


@slow
@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_floods_and_text_that_is_not_utf8(try_backend, tmp_path, workers):
    source = r"""
        version = os.fsdecode(b"caf\xe9")
        def is_wrong(case):
            os.write(1, b"first\xff" + b"x" * 20_000_000 + b"last")
            warnings.warn(version)
            if case == "4x2":
                raise __import__("infercts").Unsupported(version)
            if case == "8x1":
                raise RuntimeError(f"start {version}" + "x" * 2_000_000 + "end")
    """
    run = try_backend(source, passed_on=[workers])
    assert run.outcomes == {"1": "passed", "4x2": "unsupported", "8x1": "failed"}, run.stdout
    failed = run.cases["8x1"]
    assert (failed["failure"], run.returncode) == ("error", 1)
    assert "start caf\\udce9" in failed["reason"]
    assert "xend" in failed["reason"]
    assert ("It printed:\nfirst" in run.stdout, "xlast" in run.stdout) == (True, True)
    assert not [text for text in ("xlast", "raise RuntimeError") if text in json.dumps(run.result)]
    assert max(path.stat().st_size for path in (tmp_path / "out").iterdir()) < 100_000


_RETRYING = """
from _pytest.runner import runtestprotocol

def pytest_collection_modifyitems(items):
    items.reverse()

def pytest_runtest_protocol(item, nextitem):
    runtestprotocol(item, log=False, nextitem=nextitem)
    item._initrequest()
    runtestprotocol(item, nextitem=nextitem)
    return True
"""
_FLAKY = """
    seen = set()
    def is_wrong(case):
        return case == "8x1" and case not in seen and not seen.add(case)
"""


@slow
def test_unknown_plugin_can_neither_retry_nor_reorder(try_backend, tmp_path):
    (tmp_path / "meddler.py").write_text(_RETRYING)
    run = try_backend(_FLAKY, passed_on=["-p", "meddler"])
    assert (run.returncode, run.outcomes) == (1, ALL_PASS | {"8x1": "failed"})
    assert list(dict.fromkeys((tmp_path / "calls").read_text().split())) == ["1", "8x1", "4x2"]


@slow
def test_installed_plugin_that_times_cases_is_turned_off(try_backend, tmp_path):
    (tmp_path / "hasty.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--hurry')\n"
        "def pytest_runtest_call(): raise TimeoutError\n"
    )
    (about := tmp_path / "pytest_timeout-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: pytest-timeout\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[pytest11]\nhasty = hasty\n")
    run = try_backend("", passed_on=["--hurry=1", "-n1"])
    assert (run.returncode, run.outcomes) == (0, ALL_PASS)
    assert "Turned off, since they could change outcomes: pytest-timeout" in run.stdout


def test_backend_keeps_its_torch_settings_to_itself(monkeypatch):
    monkeypatch.setattr("infercts.harness.cases.isolation._left_by_backend", {})

    def settings():
        made, tf32 = torch.empty(0), torch.backends.cuda.matmul.allow_tf32
        return made.dtype, made.device.type, torch.is_grad_enabled(), tf32

    usual = settings()
    with backends_settings():
        torch.set_default_dtype(torch.bfloat16)
        torch.set_default_device("meta")
        torch.set_grad_enabled(False)
        torch.backends.cuda.matmul.allow_tf32 = True
    backend = IsolatedBackend(type("Backend", (), {"topk": settings}))
    assert (backend.topk(), settings()) == ((torch.bfloat16, "meta", False, True), usual)
    assert backend.called == {"topk"}


@slow
def test_rerun_command_carries_the_switches(try_backend, shell, tmp_path):
    source = (
        "switches = ['PATH_A', 'MY_TOKEN']; is_wrong = lambda _: os.environ.get('PATH_A') == 'a b'"
    )
    run = try_backend(source, PATH_A="a b", MY_TOKEN="secret")
    rerun = run.cases["8x1"]["rerun"]
    assert "secret" not in rerun
    line = rerun.replace("infercts check", f"{sys.executable} -m infercts check")
    (tmp_path / "again.py").write_text(
        f"import subprocess; exit(subprocess.call({line!r}, shell=True))"
    )
    again = shell("again")
    assert (again.returncode, run.cases["8x1"]["reason"].partition("Rerun")[0] in again.stdout) == (
        1,
        True,
    )
    again = shell("infercts", "check", "--failed-in=out", "--", "-n0")
    assert (again.returncode, again.stdout.count("FAILED")) == (1, 3)


@slow
def test_failed_in_repeats_an_option_that_was_given_with_a_space(try_backend, shell, tmp_path):
    try_backend("is_wrong = lambda case: case == '8x1'", passed_on=["--without", "poison"])
    assert shell("infercts", "check", "--failed-in=out", "--out=again", "--", "-n0").returncode == 1
    again = json.loads((tmp_path / "again" / "result.json").read_text())
    assert again["conditions_off"] == ["poison"]


def test_second_run_into_one_folder_is_refused(command, tmp_path):
    with Folder(tmp_path / "out"):
        status, said = command("qualify", "--out=out")
    assert (status, said) == (2, "ERROR: another run is writing to out: choose another --out\n")


@slow
@pytest.mark.parametrize("flag", ["--collect-only", "--fixtures", "--help"])
def test_listing_leaves_the_folder_alone(shell, tmp_path, flag):
    finished = shell("infercts", "qualify", "--", flag, "suite/sconv/test_metadata.py")
    assert (finished.returncode, list(tmp_path.iterdir())) == (0, [])
    assert {"--collect-only": "test_metadata[8x1]"}.get(flag, "rig") in finished.stdout


@slow
def test_failure_of_the_harness_leaves_one_file_to_send(try_backend, tmp_path):
    source = """
        import infercts.harness.cases.machine as machine
        machine.Machine.stack = lambda *_: open("/home/alice/driver")
    """
    run = try_backend(source)
    assert (run.returncode, "Traceback" in run.stdout) == (10, False)
    assert "attach out/infercts-error.txt" in run.stdout
    sent = (tmp_path / "out" / "infercts-error.txt").read_text()
    assert ("FileNotFoundError" in sent, "torch 2." in sent, "alice" in sent) == (True, True, False)


def test_command_imports_no_gpu_library():
    probe = "import sys, infercts.cli.app; sys.exit(bool({'torch', 'triton'} & sys.modules.keys()))"
    assert subprocess.call([sys.executable, "-c", probe]) == 0
