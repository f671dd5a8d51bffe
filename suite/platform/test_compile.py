"""A backend's Triton kernels build for the target at serving shapes, and would launch there."""

from functools import partial

import pytest

from infercts.backends import DEFAULT_BACKEND
from infercts.compiling.process import build_apart
from infercts.compiling.table import problems_of
from infercts.harness.cases.launches import watching_launches
from infercts.harness.cases.machine import has_triton
from infercts.harness.cases.rig import CaseFailure
from infercts.results.records import Evidence, Outcome
from suite.naming import each_target
from suite.platform.shapes import SUBJECTS, drive

pytestmark = pytest.mark.compile


class FirstLaunch(BaseException):
    """Not an Exception, which a backend might catch."""


def runs_here_without_triton(rig, subject):
    def stop(_):
        raise FirstLaunch

    try:
        with watching_launches(stop):
            rig.when_there_is_room(lambda: [*drive(rig.run.backend.name, rig.target, [subject])])
    except (FirstLaunch, Exception):
        return False
    return True


@each_target()
@pytest.mark.parametrize("subject", SUBJECTS)
def test_kernels_fit(rig, subject, target):
    builds, error = [], ""
    if has_triton():
        # The self-tests build every shape of the builtin kernels, for every target.
        is_asked_for = rig.run.named == (target.name,) or rig.run.machine.card
        is_quick = rig.run.backend.name == DEFAULT_BACKEND and not is_asked_for
        launch = partial(drive, rig.run.backend.name, target, [subject], is_quick)
        builds, error = build_apart(launch, target)
        if error and rig.run.machine.card:  # its kernels of other kinds may need a real GPU
            builds, error = build_apart(launch, target, hide_gpus=False)
    # Kernels of another kind may refuse a card that they were not built for.
    if not builds and (not error or runs_here_without_triton(rig, subject)):
        rig.skip(Outcome.NOT_APPLICABLE, f"the backend launches no Triton kernel for {subject}")
    rig.evidence, rig.builds = Evidence.COMPILED, builds
    if problems := problems_of(builds) + [error] * bool(error):
        raise CaseFailure("\n".join(problems))
