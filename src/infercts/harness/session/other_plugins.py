"""Turns off installed pytest plugins that would change which cases run, or how they end."""

import re

import pytest

# They retry, repeat, shuffle, fork or time cases, or change the exit status. Against those that
# are not listed, the first attempt's failure stands and the order is restored.
_INTERFERING = re.compile(
    r"rerun|retry|flaky|flakefinder|repeat|random|reverse|shuffle|timeout|fail.slow|forked"
    r"|isolate|parallel|exit.code|testmon"
)


def turn_off(config: pytest.Config) -> list[str]:
    """Their options have been read, and stay legal. Returns their names."""
    names = set()
    for plugin, distribution in config.pluginmanager.list_plugin_distinfo():
        name = distribution.project_name
        if _INTERFERING.search(name.lower()) and config.pluginmanager.is_registered(plugin):
            config.pluginmanager.unregister(plugin)
            names.add(name)
    return sorted(names)
