"""`infercts qualify` and plain pytest, run as a user runs them."""

import shlex
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.selftest

RIGHT = "suite.selftest.backends.right:Right"
FAULTY = "suite.selftest.backends.faulty"
FEW = "-k", "test_metadata and (8x1 or 500x1)"
IN_PROCESS = "-n", "0"


def outcomes(result):
    return [case["outcome"] for case in result["cases"] if case["outcome"] != "deselected"]


def test_rehearsal_of_two_targets_runs_shared_cases_once(qualify, tmp_path):
    finished, result = qualify("--", "-m", "sconv", *FEW)

    assert (finished.returncode, result["format"], result["verdict"]) == (0, 2, "rehearsal")
    assert [claim["target"] for claim in result["claims"]] == ["sm120", "cdna4"]
    passed = [case for case in result["cases"] if case["outcome"] == "passed"]
    assert [(case["evidence"], case["targets"]) for case in passed] == [
        ("cpu", ["sm120", "cdna4"])
    ] * 3
    sizes = [claim["must_pass"] for claim in result["claims"]]
    assert sizes[0] != sizes[1]
    assert min(sizes) > 1000
    assert not any("selftest" in case["id"] for case in result["cases"])
    for said in (
        "device: cpu",
        "backend: builtin, seed: 0",
        "[100%]",
        "sconv:     rehearsal",
        "Verdict: rehearsal",
    ):
        assert said in finished.stdout
    junit = ElementTree.parse(tmp_path / "out" / "junit.xml").find("testsuite")
    passed = [it.get("name") for it in junit.iter("testcase") if it.find("skipped") is None]
    assert (junit.get("failures"), len(passed)) == ("0", 3)
    assert junit.find("testcase[@classname='verdict.cdna4'][@name='sconv']") is not None
    assert result["selection"]["markers"] == "sconv"
    # Or a case could fail while every subject is conformant.
    assert [case["id"] for case in result["cases"] if "subject" not in case] == []
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_absent_card_is_incomplete_and_the_earlier_result_is_kept(qualify, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "result.json").write_text("precious")

    finished, result = qualify("--target", "cdna4")

    assert (finished.returncode, result["verdict"], result["cases"]) == (10, "incomplete", [])
    assert "cdna4 (gfx950) is required, and this run has no GPU" in finished.stdout
    assert ElementTree.parse(tmp_path / "out" / "junit.xml").find(".//failure") is not None
    assert (tmp_path / "out" / "earlier-1" / "result.json").read_text() == "precious"


@pytest.mark.slow
def test_nightly_failure_is_saved_and_its_command_fails_the_same_way(
    qualify, shell, command, tmp_path
):
    options = f"--backend={FAULTY}:LeavesPadding", "--seed=7", "--target=cdna3", "--rehearse"
    nightly = "--hypothesis-profile=nightly", "-k", "test_any_batch"
    finished, result = qualify(*options, "--", *nightly, *IN_PROCESS)
    assert (finished.returncode, result["verdict"]) == (1, "nonconformant")
    assert f"seed: 7, --hypothesis-seed={result['stack']['search_seed']}" in finished.stdout
    (saved,) = (tmp_path / "out" / "failures").iterdir()
    assert saved.read_text().endswith("input:\n  lengths: [1]\n  padding: 1\n")
    status, said = command("verify", "out")
    assert (status, said.splitlines()[-1]) == (0, "Intact. Verdict: nonconformant")
    (failed,) = (case for case in result["cases"] if case["outcome"] == "failed")
    assert "MetadataCase(lengths=(1,), padding=1)" in failed["reason"]  # shrunk
    assert failed["reason"] in finished.stdout

    again = shell(*shlex.split(failed["rerun"].removeprefix("TRITON_INTERPRET=1 ")), *IN_PROCESS)

    assert again.returncode == 1
    assert failed["reason"] in again.stdout


@pytest.mark.slow
def test_refusal_inside_the_scope_is_incomplete(qualify, tmp_path):
    finished, result = qualify(f"--backend={FAULTY}:Refuses", "--", *FEW, *IN_PROCESS)
    assert (finished.returncode, result["verdict"]) == (10, "incomplete")
    assert outcomes(result) == ["unsupported", "passed", "passed"]
    skipped = ElementTree.parse(tmp_path / "out" / "junit.xml").find(".//skipped")
    assert skipped.text.endswith("too many <requests> \\x1b[31m")


@pytest.mark.slow
def test_selection_with_no_backend_case_is_incomplete(qualify):
    finished, result = qualify("--", "-k", "test_segment_policy", *IN_PROCESS)
    assert (finished.returncode, set(outcomes(result))) == (10, {"passed"})
    assert "no case ran the backend" in finished.stdout


@pytest.mark.slow
def test_cases_stay_inside_a_declared_scope(qualify):
    selection = (
        "-k",
        (
            "(test_drawn and test_seeded) or test_seeded[0] or test_scoring or test_all_64 "
            "or test_kernels_fit[attention-sm120]"
        ),
    )
    finished, result = qualify(f"--backend={FAULTY}:Narrow", "--", *selection, *IN_PROCESS)

    assert finished.returncode == 0, finished.stdout
    by_id = {case["id"].partition("suite/")[2]: case["outcome"] for case in result["cases"]}
    drawn = [outcome for name, outcome in by_id.items() if "test_drawn.py::test_seeded" in name]
    assert set(drawn) == {"passed"}
    assert by_id["attention/test_long_contexts.py::test_all_64_segments_hold_keys"] == "passed"
    assert by_id["attention/test_features.py::test_scoring[sinks-one-pass]"] == "out-of-scope"
    assert by_id["sconv/test_convolution.py::test_seeded[0]"] == "out-of-scope"
    assert by_id["platform/test_compile.py::test_kernels_fit[attention-sm120]"] == "not-applicable"
    assert "dtypes float16; head_sizes 64" in finished.stdout


@pytest.mark.slow
def test_conditions_outside_the_scope_never_occur(qualify, pytestconfig):
    path = pytestconfig.rootpath / "suite" / "sconv"
    finished, result = qualify(f"--backend={FAULTY}:Unpadded", "--", path, *IN_PROCESS)
    assert set(outcomes(result)) == {"passed", "out-of-scope"}, finished.stdout
    assert all(case["id"].startswith("suite/sconv/") for case in result["cases"])
    assert not result["whole_suite"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--target", "sm12"], "unknown target 'sm12' (did you mean 'sm121'?)"),
        (["--require", "atention"], "(did you mean 'attention'?)"),
        (["--shard", "0/2"], "must be I/N"),
        (["--", "-m", "sconv or atention"], "unknown marker 'atention'"),
        (["--", "suite/nothing.py"], "file or directory not found"),
        (["--out", "/dev/null/out"], "cannot write results to /dev/null/out"),
        (["--", "--without=posion"], "unknown serving condition 'posion'"),
        (["--", "--example={"], "--example is not JSON"),
        (["--", "--hypothesis-profile=nope"], "'nope' is not registered"),
        (["--", "--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        (["--", "-m", "sconv and"], "Wrong expression passed to '-m'"),
        (["--", "-n1", "--case", "suite/nothing.py::test"], "no case is named"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
@pytest.mark.slow
def test_bad_usage_gets_one_message(shell, tmp_path, arguments, cause):
    earlier = tmp_path / "infercts-results" / "result.json"
    earlier.parent.mkdir()
    earlier.write_text("precious")
    finished = shell("infercts", "qualify", *arguments)
    assert finished.returncode == 2
    assert finished.stdout.count(cause) == 1
    assert "Traceback" not in finished.stdout
    assert [path.read_text() for path in earlier.parent.iterdir()] == ["precious"]


@pytest.mark.slow
def test_backend_in_the_manual_passes(qualify, tmp_path, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "backends.md").read_text()
    (tmp_path / "my_kernels.py").write_text(manual.split("```")[1].removeprefix("python"))
    some = "-m", "attention", "-k", "test_serving or test_batch or test_numerics"
    finished, result = qualify("--backend", "my_kernels", "--", *some, *IN_PROCESS)
    assert (finished.returncode, result["verdict"]) == (0, "rehearsal")
    assert outcomes(result).count("passed") > 30
    assert result["stack"]["backend_version"] == "1.0"


def test_start_up_imports_neither_torch_nor_triton(shell):
    finished = shell("infercts", "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in finished.stdout.splitlines()}
    assert "infercts.cli.qualify" in imported
    assert not imported & {"torch", "triton"}


@pytest.fixture
def plain_pytest(shell, pytestconfig):
    def run(*arguments, **variables):
        quiet = "-q", "-p", "no:cacheprovider"
        return shell("pytest", *quiet, *arguments, cwd=pytestconfig.rootpath, **variables)

    return run


@pytest.mark.parametrize("workers", [("-p", "no:xdist"), ("-n", "1")], ids=["alone", "xdist"])
@pytest.mark.slow
def test_bare_marker_claims_a_verdict(plain_pytest, tmp_path, workers):
    backend = tmp_path / "only_metadata.py"
    backend.write_text(
        "from suite.selftest.backends.right import Right\n"
        "sconv_seq_metadata = Right().sconv_seq_metadata\n"
    )
    # The cases of other subjects have no part in this, and would take minutes.
    (tmp_path / "hasty.py").write_text(
        "def pytest_pyfunc_call(pyfuncitem):\n"
        "    return pyfuncitem.path.parent.name not in ('attention', 'sconv') or None\n"
    )
    hasty = "-p", "hasty", "-o", f"pythonpath={tmp_path}"
    finished = plain_pytest("-m", "cdna4", f"--backend={backend}", *hasty, *workers)
    assert finished.returncode == 0
    assert "out-of-scope: the backend has no paged_attention" in finished.stdout
    assert finished.stdout.endswith("Verdict: rehearsal (no card is qualified)\n")


@pytest.mark.slow
def test_other_selections_keep_pytests_exit_codes(plain_pytest):
    finished = plain_pytest("-m", "sm90", "-k", "no_such_case", f"--backend={RIGHT}")
    assert finished.returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "Verdict" not in finished.stdout


def test_subject_that_never_reached_the_backend_is_red_under_plain_pytest(plain_pytest):
    only = "suite/attention/test_serving.py", "suite/attention/test_share_policy.py"
    finished = plain_pytest(
        *only, "-m", "cdna4 and attention", "--backend=suite.selftest.backends.harmful:OnlyMetadata"
    )
    assert finished.returncode == 10
    assert "attention was asked for, but none of its cases reached the backend" in finished.stdout


@pytest.mark.parametrize("marker", ["cdna4", "cdna4 and attention and not sm90"])
@pytest.mark.slow
def test_required_card_under_plain_pytest(plain_pytest, marker):
    finished = plain_pytest("-m", marker, "--require-device", "-n", "1")
    assert finished.returncode == 10
    assert "cdna4 (gfx950) is required" in finished.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "narrowed", [(), ("suite/sconv/test_metadata.py", *FEW)], ids=["all", "few"]
)
def test_driver_without_a_visible_gpu_never_falls_back(plain_pytest, tmp_path, narrowed):
    (tmp_path / "with_driver.py").write_text(
        "from infercts.targets import detect\ndetect._DRIVER_NODES['/dev/null'] = 'NVIDIA'\n"
    )
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "TRITON_INTERPRET": "0"}
    finished = plain_pytest(
        *narrowed, "-m", "sm90", "-p", "with_driver", "-o", f"pythonpath={tmp_path}", **hidden
    )
    assert finished.returncode == 10
    assert "driver, but torch sees no GPU" in finished.stdout
