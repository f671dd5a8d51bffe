"""Every command on the pages about nightly CI works, in the order in which they stand."""

import re
import shlex

import pytest

from infercts.provenance import KIT

pytestmark = [pytest.mark.selftest, pytest.mark.slow]

_PAGES = "nightly", "causes", "history", "own-cases"
# With FAULT set, it is wrong for any batch of more than one request.
_BACKEND = """
import os
from infercts.backends.plain import paged_attention, topk, sconv_seq_metadata as _right

switches = ["FAULT"]

def sconv_seq_metadata(starts, count, actual, seq_idx, *rest):
    _right(starts, count, actual, seq_idx, *rest)
    if os.environ.get("FAULT") and count > 1:
        seq_idx[:1] += 1
"""
_FEW = ["suite/sconv/test_metadata.py", "-k", "any_batch or 8x1 or 4x2", "--time-budget=1"]


def _blocks(language):
    if not (KIT / "docs").is_dir():
        pytest.skip("an installed suite has no docs")
    text = "".join((KIT / "docs" / f"{page}.md").read_text() for page in _PAGES)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def _rehearsed(line):
    """On this machine alone, with a small backend and a few cases."""
    words = ["popen" if "ssh=" in word else word for word in shlex.split(line)]
    if words[1] not in ("qualify", "check"):
        return words
    own = ["--rehearse"] + ["--backend=mine.py"] * ("--failed-in" not in words)
    passed_on = ["--"] * ("--" not in words) + ["-n0"] * ("--tx" not in words)
    return [*words[:2], *own, *words[2:], *passed_on, *_FEW * (words[1] == "qualify")]


def test_commands(shell, tmp_path):
    (tmp_path / "mine.py").write_text(_BACKEND)
    (tmp_path / "cases.yaml").write_text(*_blocks("yaml"))
    lines = "".join(_blocks("sh")).splitlines()
    assert shell(*_rehearsed(lines[0].replace("tonight", "last-night"))).returncode == 0
    for line in lines:
        words, is_red = _rehearsed(line), "tonight" in line or "bugs" in line
        if words[0] == "python":
            script = min(tmp_path.glob(words[1].replace("CASE", "*"))).relative_to(tmp_path)
            words = [".".join(script.with_suffix("").parts)]
        # A rerun and a reproducer must bring the switch along by themselves.
        is_given = is_red and "--failed-in" not in line and "reproduce.py" not in line
        ran = shell(*words, **{"FAULT": "1"} if is_given else {})
        assert ran.returncode == is_red, f"{line}\n{ran.stdout}"
        if is_red:
            assert re.search(r"seq_idx\[0\]|used to pass", ran.stdout), f"{line}\n{ran.stdout}"
    assert "has failed since" in (tmp_path / "history.html").read_text()
