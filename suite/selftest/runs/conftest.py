import json
import textwrap

import pytest

METADATA = "suite/sconv/test_metadata.py"
_PRELUDE = """
import atexit, ctypes, os, signal, sys, time, warnings
from infercts.backends.plain import sconv_seq_metadata as _right

def sconv_seq_metadata(*arguments):
    case = os.environ["PYTEST_CURRENT_TEST"].partition("[")[2].partition("]")[0]
    with open("calls", "a") as calls:
        print(case, file=calls)
    if not is_wrong(case):
        _right(*arguments)

def is_wrong(case):
    return False
"""


@pytest.fixture
def try_backend(shell, tmp_path):
    """Qualifies `source` on three cases, as a backend whose `is_wrong(case)` may do anything."""

    def run(source, *options, passed_on=(), command="qualify", **variables):
        (tmp_path / "mine.py").write_text(_PRELUDE + textwrap.dedent(source))
        cases = [f"{METADATA}::test_metadata[{name}]" for name in ("1", "8x1", "4x2")]
        own = "--backend=mine.py", "--target=sm120", "--rehearse", "--out=out", *options
        finished = shell("infercts", command, *own, "--", *cases, "-n0", *passed_on, **variables)
        finished.result = json.loads((tmp_path / "out" / "result.json").read_text())
        finished.cases = {it["id"].partition("[")[2][:-1]: it for it in finished.result["cases"]}
        finished.outcomes = {name: it["outcome"] for name, it in finished.cases.items()}
        return finished

    return run
