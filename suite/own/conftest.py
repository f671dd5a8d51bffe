from infercts.harness.session.run import RUN
from infercts.protocol import Condition
from suite.common.case import PLAIN
from suite.families import OPERATIONS, parameter
from suite.own.reading import case_of


def pytest_ignore_collect(config):
    """With no parameters pytest would make one skipped case, and no run could qualify."""
    return None if config.stash[RUN].files.own_cases else True


def _variants(own):
    """Under the default conditions, under none that changes inputs, and with each further one."""
    case = case_of(own)

    def variant(label, markers=(), off=(), also=()):
        off, also = (tuple(dict.fromkeys(it)) for it in (case.off + off, case.also + also))
        given = own, case.but(off=off, also=also)
        return parameter(f"{own.name}/{label}", OPERATIONS[own.operation], given, *markers)

    yield variant("default")
    yield variant("plain", off=PLAIN)
    for condition in Condition:
        if not condition.traits.default:
            yield variant(
                condition.value, ["silicon"] * condition.traits.needs_gpu, also=(condition,)
            )


def pytest_generate_tests(metafunc):
    cases = [it for own in metafunc.config.stash[RUN].files.own_cases for it in _variants(own)]
    metafunc.parametrize(["operation", "given"], cases)
