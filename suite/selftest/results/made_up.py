"""Results made by hand, for the tests of what reads them."""

from datetime import date, datetime, timezone

from infercts import Scope
from infercts.results.records import (
    Case,
    Claim,
    Device,
    Evidence,
    FailureKind,
    Outcome,
    Result,
    Stack,
    Suite,
    Verdict,
    Waiver,
    WaiverUse,
)
from infercts.results.verdict import judged

TODAY = date(2030, 6, 15)
_FAILURES = {
    "failed": FailureKind.WRONG_RESULT,
    "crashed": FailureKind.CRASH,
    "unsupported": FailureKind.UNSUPPORTED,
}


def case(outcome="passed", id="a", **fields):
    ran = {"operation": "sconv", "evidence": Evidence.SILICON, "arch": "sm_90", "targets": ["sm90"]}
    ran |= {"subject": "sconv", "failure": _FAILURES.get(outcome)}
    return Case(id=id, outcome=Outcome(outcome), **ran | fields)


def stack(arch="sm_90", card="1", name="card", driver="1", **fields):
    sizes = {"compute_units": 1, "memory_bytes": 1}
    device = arch and Device(name=name, arch=arch, driver=driver, runtime="1", id=card, **sizes)
    usual = {"torch": "2.10.0", "triton": "3", "python": "3", "backend": "b", "seed": 0}
    return Stack(device=device, **usual | fields)


def waiver(cases="a", **fields):
    usual = {"reason": "why", "link": "https://example.com/1", "expires": TODAY}
    return WaiverUse(waiver=Waiver(cases=cases, **usual | fields))


def result(*cases, **fields):
    usual = {
        "verdict": Verdict.CONFORMANT,
        "claims": [Claim(target="sm90", arch="sm_90")],
        "suite": Suite(version="0", commit=None),
        "started": datetime(TODAY.year, TODAY.month, TODAY.day, 23, tzinfo=timezone.utc),
        "seconds": 0,
        "stack": stack(),
        "scopes": {"sconv": Scope()},
        "conditions_off": [],
        "whole_suite": True,
        "problems": [],
    }
    return judged(Result(cases=list(cases), **usual | fields))
