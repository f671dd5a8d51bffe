from suite.common.tiers import tier_of


def pytest_itemcollected(item):
    if tier := tier_of(item.nodeid):
        item.add_marker(tier)
