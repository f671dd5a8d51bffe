"""A user's own cases, from --cases."""

import msgspec
import pytest

from infercts.harness.cases.rig import CaseFailure
from infercts.results.own_cases import as_yaml
from infercts.results.records import Outcome
from suite.common.operation import check, context_of
from suite.own.reading import why_invalid

pytestmark = [pytest.mark.unpinned, pytest.mark.own]


def test_case(rig, operation, given):
    own, case = given
    try:
        check(rig, operation, case)
    except CaseFailure as failure:
        # Fields can be right one by one, and make no sense together.
        is_plain_torch = rig.setup.backend.name == "torch" and failure.kind == "wrong-result"
        if not is_plain_torch and (cause := why_invalid(operation, case)):
            rig.skip(
                Outcome.NOT_RUN, f"{own.place} is invalid: plain torch fails it too, with {cause}"
            )
        fields = msgspec.json.decode(
            msgspec.json.encode(case.settled(context_of(rig, own.operation)))
        )
        what = str(failure).partition("\n")[2]
        failure.args = (f"{as_yaml(own.name, own.operation, fields)}\n{what}",)
        raise
