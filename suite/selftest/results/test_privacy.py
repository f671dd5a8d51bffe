"""No file names a user, a home folder or a peer's address."""

import pytest

from infercts.results.privacy import anonymous, anonymous_text, host_label, switch_value
from suite.selftest.results.made_up import case, result, stack

pytestmark = pytest.mark.selftest


@pytest.fixture(autouse=True)
def _home_behind_a_link(tmp_path, monkeypatch):
    (tmp_path / "disk" / "carol").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "disk" / "carol")
    monkeypatch.setenv("HOME", str(tmp_path / "link"))
    monkeypatch.setenv("LOGNAME", "carol")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('File "{tmp}/link/k.py"', 'File "~/k.py"'),
        ("['gcc', '-I{tmp}/link/include', '-L{tmp}/disk/carol']", "['gcc', '-I~/include', '-L~']"),
        ("-I/home/alice/a -Wl,-rpath,/Users/bob/lib", "-I~/a -Wl,-rpath,~/lib"),
        ("PATH=/bin:/home/alice/bin file:///home/alice/k.so", "PATH=/bin:~/bin file://~/k.so"),
        (r"b'error\n/home/alice/k.c'", r"b'error\n~/k.c'"),
        (
            "/tmp/torchinductor_carol/a /scratch/carol/b",
            "/tmp/torchinductor_$USER/a /scratch/$USER/b",
        ),
        (
            "cannot reach 192.0.2.17:50052 or [2001:db8::7]",
            "cannot reach (address):50052 or [(address)]",
        ),
        ("ssh carol@gpu1; https://me:secret@example.com", "ssh (address); https://example.com"),
        ("/opt/home/k.py suite/x/test_carol.py::a 127.0.0.1 libcudnn.so.9.1.0.70 12:30:01", None),
    ],
)
def test_text(tmp_path, text, kept):
    assert anonymous_text(text.format(tmp=tmp_path)) == (kept or text)


def test_every_field_of_a_result_but_versions_and_ids():
    path = "/home/alice/k.py"
    failed = case("failed", "t[1.2.3.4]", reason=path, rerun=path, output=path)
    own = stack(backend=path, backend_version="9.10.2.21", switches={"LIB": path})
    cleaned = anonymous(result(failed, stack=own, options=[path], problems=[path]))
    assert "alice" not in repr(cleaned)
    assert (cleaned.cases[0].id, cleaned.stack.backend_version) == ("t[1.2.3.4]", "9.10.2.21")


def test_axis_figure_or_switch_may_have_the_name_of_a_field():
    named = case(traits={"output": "fp32"}, figures={"output": 1.0}, output="printed")
    cleaned = anonymous(result(named, stack=stack(switches={"output": "1"})))
    (kept,) = cleaned.cases
    assert (kept.traits, kept.figures, kept.output) == (named.traits, named.figures, None)
    assert cleaned.stack.switches == {"output": "1"}


def test_switches_and_hosts():
    names = "HF_TOKEN", "MY_API_KEY", "MASTER_ADDR", "MAX_NUM_TOKENS"
    assert [switch_value(name, "7") for name in names] == ["(set)", "(set)", "(set)", "7"]
    assert host_label("gpu1.lab.example.com") == "gpu1"
    assert host_label("192.0.2.1").startswith("host-")
    assert host_label("192.0.2.1") != host_label("192.0.2.2")
