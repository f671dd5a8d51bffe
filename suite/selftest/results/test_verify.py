"""`infercts verify` sees each way to better a result, and readers name what is wrong in one."""

import shutil
import zipfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from infercts.backends import load_backend
from infercts.provenance import KIT, backend_digest, part_digests, suite_identity
from infercts.results import verify
from infercts.results.files import as_json, write_result
from infercts.results.must_pass import MustPass, read_pin, repinned
from infercts.results.records import Claim, Part, Verdict
from infercts.results.summary import closing
from infercts.results.verdict import judged
from suite.naming import named
from suite.selftest.results.made_up import case, result

pytestmark = pytest.mark.selftest


@pytest.fixture(scope="module")
def honest():
    """The whole list, of which the first case failed."""
    pin = read_pin(KIT)
    first, *others = sorted(pin.of("sm90"))
    claim = Claim(
        target="sm90", arch="sm_90", list_version=pin.version, list_digest=pin.digest("sm90")
    )
    cases = case("failed", first), *(case(id=name) for name in others)
    return result(*cases, claims=[claim], suite=suite_identity(KIT))


def test_intact_result_exits_0_whatever_its_verdict_and_after_a_new_report(
    honest, command, tmp_path
):
    write_result(honest, tmp_path / "r")
    (tmp_path / "r" / "report.html").unlink()
    assert "report.html cannot be read" in command("verify", "r")[1]
    assert command("report", "r")[0] == 0
    status, said = command("verify", "r")
    assert (status, said.splitlines()[-1]) == (0, "Intact. Verdict: nonconformant")


def test_edited_file_shows_even_after_a_new_report(honest, command, tmp_path):
    path = write_result(honest, tmp_path / "r")[0]
    path.write_text(path.read_text().replace('"driver": "1"', '"driver": "2"'))
    command("report", "r")
    status, said = command("verify", "r")
    assert status == 1
    assert "FAILED file digests: result.json has changed" in said
    assert "Verdict" not in said


def with_claim(result, **changes):
    return replace(result, claims=[replace(result.claims[0], **changes)])


def with_parts(result, parts):
    return replace(result, suite=replace(result.suite, digests=result.suite.digests | parts))


@named(
    "forgery",
    {
        "verdict": (lambda r: replace(r, verdict=Verdict.CONFORMANT), "make it nonconformant"),
        "count": (lambda r: with_claim(r, passed=r.claims[0].must_pass), "do not follow"),
        "case-dropped": (lambda r: judged(replace(r, cases=r.cases[1:])), "leaves out 1 must-pass"),
        "case-unlisted": (
            lambda r: judged(replace(r, cases=[replace(r.cases[0], targets=[]), *r.cases[1:]])),
            "leaves out 1 must-pass",
        ),
        "waived-without-a-waiver": (
            lambda r: replace(r, cases=[replace(r.cases[0], waived=["sm90"]), *r.cases[1:]]),
            "do not follow",
        ),
        "older-format": (lambda r: replace(r, format=1, verdict=Verdict.CONFORMANT), "format 1"),
        "other-card": (lambda r: with_claim(r, target="sm120"), "but sm120 is sm_120"),
        "other-list": (lambda r: with_claim(r, list_digest="0"), "as pinned here"),
        "wider-bounds": (lambda r: with_parts(r, {"reference/attention.py": "0"}), "reference/att"),
        "added-plugin": (lambda r: with_parts(r, {"suite/conftest.py": "0"}), "suite/conftest.py"),
    },
)
def test_forgery_with_fresh_digests(honest, command, tmp_path, forgery):
    forge, cause = forgery
    write_result(forge(honest), tmp_path / "r")
    status, said = command("verify", "r")
    assert status == 1
    assert cause in said


def test_digests_see_any_change_but_an_added_regression(tmp_path):
    shutil.copytree(KIT / "reference", tmp_path / "reference")
    (tmp_path / "fixtures" / "regressions").mkdir(parents=True)
    (tmp_path / "fixtures" / "regressions" / "shipped.yaml").touch()
    ours = part_digests(tmp_path)
    (tmp_path / "fixtures" / "regressions" / "shipped.yaml").rename(
        tmp_path / "fixtures/regressions/own.yaml"
    )
    with (tmp_path / "reference" / "attention.py").open("a") as file:
        file.write(" ")
    changed = verify.differing_parts(part_digests(tmp_path), ours)
    assert changed == ["fixtures/regressions/shipped.yaml", "reference/attention.py"]


def test_backends_digest_follows_its_source(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("def topk(): ...\n")
    backend = load_backend(str(path)).implementation
    before = backend_digest(backend)
    path.write_text("def topk(): pass\n")
    assert before != backend_digest(backend)


def test_renamed_case_is_missing_until_the_list_is_pinned_again():
    pin = MustPass(version=3, portable=["a", "old"], targets={"cdna4": ["own"]})
    cases = {"a": case(), "new": case(id="new")}
    pin.mark_missing(cases, ["sm90"])
    judged = result(*cases.values())
    assert judged.verdict == "incomplete"
    assert (
        "such as old; if that is meant, run `pytest --pin-must-pass`" in judged.claims[0].reasons[0]
    )

    assert repinned(pin, {"a": [], "old": [], "own": ["cdna4"]}) == pin
    again = repinned(pin, {"a": [], "new": [], "own": ["cdna4"]})
    assert (again.version, again.of("sm90")) == (4, {"a", "new"})
    assert again.digest("sm90") != pin.digest("sm90")


def test_pin_is_up_to_date(shell):
    options = "--pin-must-pass", "--collect-only", "-qq", "-p", "no:cacheprovider"
    finished = shell("pytest", *options, cwd=KIT, INFERCTS_TARGETS="")
    assert finished.returncode == 0, finished.stdout.rpartition("Exit: ")[2]


def test_hand_in_is_verified_and_reported_as_an_archive(honest, command, tmp_path):
    write_result(honest, tmp_path / "r")
    for kind in "gztar", "zip":
        archive = Path(shutil.make_archive(tmp_path / "sent", kind, tmp_path, "r"))
        status, said = command("verify", archive.name)
        assert (status, said.splitlines()[-1]) == (0, "Intact. Verdict: nonconformant")
        assert said.startswith(f"{archive.name}/r/result.json: ")
        assert command("report", archive.name) == (0, "Wrote sent.report.html\n")
        archive.write_bytes(archive.read_bytes()[:2000])
        status, said = command("verify", archive.name)
        assert (status, f"{archive.name}: this archive cannot be read" in said) == (2, True)


def test_archive_writes_nothing_outside_its_folder(command, tmp_path):
    with zipfile.ZipFile(tmp_path / "sent.zip", "w") as archive:
        archive.writestr("../../result.json", "")
    assert command("verify", "sent.zip") == (
        2,
        "ERROR: sent.zip: this archive cannot be read: ../../result.json lies outside it\n",
    )


def test_require_on_verify(honest, command, tmp_path):
    write_result(honest, tmp_path / "r")
    assert command("verify", "r", "--require", "nonconformant")[0] == 0
    status, said = command("verify", "r", "--require", "partial")
    assert (status, "not met: partial: the verdict is nonconformant" in said) == (10, True)
    assert command("verify", "r", "--require", "atention")[0] == 2


@pytest.mark.parametrize("is_gone", [False, True], ids=["empty", "gone"])
def test_card_without_a_result_is_named(honest, command, tmp_path, is_gone):
    write_result(
        replace(honest, card=Part(number=0, count=2) if is_gone else None), tmp_path / "r/card-0"
    )
    if not is_gone:
        (tmp_path / "r" / "card-1").mkdir()
    status, said = command("verify", "r")
    assert (status, said.splitlines()[-1]) == (1, "NOT INTACT: r/card-1 has no result.")
    assert command("verify", "r/card-0")[0] == 0


def test_report_of_another_file_leaves_the_folders_result_alone(honest, command, tmp_path):
    before = {path: path.read_bytes() for path in write_result(honest, tmp_path / "r")}
    (tmp_path / "r" / "other.json").write_bytes(as_json(result(case())))
    assert command("report", "r/other.json") == (0, "Wrote r/other.report.html\n")
    assert before == {path: path.read_bytes() for path in before}
    assert command("verify", "r")[0] == 0


def test_condition_that_was_off_is_said_everywhere(honest, command, tmp_path):
    weakened = judged(replace(honest, conditions_off=["poison"]))
    _, junit, page = (path.read_text() for path in write_result(weakened, tmp_path / "r"))
    for text in junit, page, command("verify", "r")[1], "\n".join(closing(weakened)):
        assert "Serving conditions turned off: poison" in text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 2', '"format": 3', "`format` is 3, and this release reads 1 to 2"),
        ('"format": 2,', "", "it has no `format`"),
        ('"seconds": 0', '"seconds": NaN', "at `$.seconds`"),
        ('"claims"', "claims", "line 5 column 2"),
        ('"outcome": "failed"', '"outcome": "fine"', "'fine' - at `$.cases[1].outcome`"),
        ('"id": "b"', '"id": "a"', "'a' is listed twice - at `$.cases[0]`"),
        ('"id": "b"', '"id": "b", "stack": 1', "no such stack - at `$.cases[1].stack`"),
        ('"id": "b"', '"id": "\\ud800"', "surrogate"),
    ],
)
def test_malformed_result_names_the_file_the_place_and_the_cause(
    command, tmp_path, old, new, cause
):
    path = write_result(result(case(), case("failed", "b")), tmp_path / "r")[0]
    path.write_text(path.read_text().replace(old, new))
    for arguments in ("verify", "r"), ("report", "r"), ("compare", "r", "r"):
        status, said = command(*arguments)
        assert (status, said.partition(": ")[2].partition(": ")[0]) == (2, "r/result.json")
        assert cause in said
