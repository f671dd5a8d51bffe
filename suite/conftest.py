from infercts.harness.session.plugin import refusing_bad_input
from infercts.harness.session.run import RUN
from suite.common.tiers import tier_of


@refusing_bad_input()
def pytest_configure(config):
    """A mistake in --cases ends the run before any worker starts."""
    if RUN in config.stash and (own_cases := config.stash[RUN].files.own_cases):
        from suite.own.reading import case_of

        for own in own_cases:
            case_of(own)


def pytest_itemcollected(item):
    if tier := tier_of(item.nodeid):
        item.add_marker(tier)
