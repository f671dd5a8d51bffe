"""Files of format 1, which every later release must read. Never rewrite them to pass."""

import json
import shutil
from datetime import date

import msgspec
import pytest

from infercts.harness.cases.rig import CaseFailure
from infercts.memory.logs.fixtures import read_fixture
from infercts.provenance import KIT
from infercts.results.reading import read_result
from infercts.results.regressions import read_regressions
from infercts.results.verify import verdict_faults
from infercts.results.waivers import read_waivers
from suite.regressions import test_regressions as regressions

pytestmark = pytest.mark.selftest

KEPT = KIT / "fixtures" / "compatibility"


def is_within(kept, read):
    """Fields may be added, but none lost or changed."""
    if isinstance(kept, dict):
        return all(name in read and is_within(value, read[name]) for name, value in kept.items())
    if isinstance(kept, list):
        return len(kept) == len(read) and all(map(is_within, kept, read))
    return kept == read


def test_result_loses_no_field_and_keeps_its_verdict():
    read = read_result(KEPT / "result.json")
    assert is_within(json.loads((KEPT / "result.json").read_text()), msgspec.to_builtins(read))
    assert (read.verdict, read.claims[0].waived) == ("nonconformant", 1)
    assert not list(verdict_faults(read))


@pytest.mark.parametrize(
    "path",
    [KEPT / "result.json", KIT / "measurements/h100/cdna4-rehearsal.json"],
    ids=["kept", "h100"],
)
def test_result_is_reported_and_compared(command, tmp_path, path):
    shutil.copy(path, tmp_path / "result.json")
    assert command("report", ".")[0] == 0
    assert f"<h1>{read_result(path).headline}" in (tmp_path / "report.html").read_text("utf-8")
    status, said = command("compare", path, ".")
    assert (status, said.splitlines()[-1]) == (0, "No regression.")


def test_stored_verdict_stands_where_todays_rules_would_give_another(tmp_path):
    fields = json.loads((KEPT / "result.json").read_text())
    fields["verdict"] = fields["claims"][0]["verdict"] = "conformant"
    (tmp_path / "result.json").write_text(json.dumps(fields))
    assert read_result(tmp_path / "result.json").verdict == "conformant"


def test_waivers():
    first, second = read_waivers(KEPT / "waivers.yaml", ["sm90", "cdna4"])
    assert [first, second] == [use.waiver for use in read_result(KEPT / "result.json").waivers]
    assert (first.stack, second.expires) == ({"backend": "*LeavesPadding"}, date(2036, 1, 31))


def test_saved_failure_still_fails(rig_with):
    saved = read_regressions(KIT, [KEPT / "saved-failure.yaml"])["saved-failure"]
    with pytest.raises(CaseFailure, match=r"lengths=\(1,\), padding=1"):
        regressions.test_replay(rig_with("suite.selftest.backends.faulty:LeavesPadding"), saved)


def test_allocator_fixture():
    (load,) = read_fixture(KEPT / "allocator-log.yaml").loads
    assert (load.model.architecture, load.contexts[0].n_ctx) == ("qwen3", 32768)
    assert [(b.buffer, b.mib) for b in load.buffers if b.kind == "kv"] == [("CUDA0", 3584.0)]
