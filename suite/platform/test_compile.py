"""A backend's Triton kernels build for the target at serving shapes, and would launch there."""

from functools import partial

import pytest

from infercts.backends import DEFAULT_BACKEND
from infercts.compiling.process import Compiled, build_in_subprocess
from infercts.harness.cases.launches import watching_launches
from infercts.harness.cases.machine import has_triton
from infercts.harness.cases.rig import CaseFailure
from infercts.harness.session.run import RUN
from infercts.protocol import FAMILIES
from infercts.results.records import Evidence, FailureKind, Outcome
from suite.common.compiling import drive
from suite.naming import each_target

pytestmark = pytest.mark.compile


class FirstLaunch(BaseException):
    """Not an Exception, which a backend might catch."""


def runs_here_without_triton(rig, subject):
    def stop(_):
        raise FirstLaunch

    try:
        with watching_launches(stop):
            rig.when_there_is_room(lambda: [*drive(rig.setup.backend.name, rig.target, [subject])])
    except (FirstLaunch, Exception):
        return False
    return True


@each_target()
@pytest.mark.parametrize(
    "subject", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in FAMILIES]
)
def test_kernels_fit(pytestconfig, rig, subject, target):
    compiled, backend = Compiled([]), rig.setup.backend.name
    if has_triton():
        # The self-tests build every shape of the builtin kernels, for every target.
        is_asked_for = pytestconfig.stash[RUN].named == (target.name,) or rig.machine.card
        launch = partial(
            drive, backend, target, [subject], backend == DEFAULT_BACKEND and not is_asked_for
        )
        is_here = bool(rig.machine.card and rig.machine.card.target.arch == target.arch)
        compiled = build_in_subprocess(launch, target, is_here=is_here)
        if compiled.error and rig.machine.card:  # its kernels of other kinds may need a real GPU
            compiled = build_in_subprocess(launch, target, hide_gpus=False)
    rig.backend.called.update(compiled.returned or ())
    # Kernels of another kind may refuse a card that they were not built for.
    if not compiled.builds and (not compiled.error or runs_here_without_triton(rig, subject)):
        rig.skip(Outcome.NOT_APPLICABLE, f"the backend launches no Triton kernel for {subject}")
    rig.evidence, rig.builds = Evidence.COMPILED, compiled.builds
    if compiled.problems:
        raise CaseFailure("\n".join(compiled.problems), FailureKind.ERROR)
