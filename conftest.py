"""Turns the plugin on, and sets how much Hypothesis explores."""

from infercts.harness.session.importing import without_assertion_rewriting

with without_assertion_rewriting():
    from hypothesis import HealthCheck, Phase, settings, strategies  # noqa: F401
    from hypothesis.internal.conjecture import providers

pytest_plugins = ["infercts.harness.session.plugin"]

# Hypothesis would search every source file of a checkout for constants to draw. That takes each
# process seconds, and makes a property's inputs depend on unrelated code.
if hasattr(providers, "_local_constants"):
    providers._get_local_constants = lambda: providers._local_constants

# Properties are seeded by --seed, so nothing is derandomised and nothing is stored.
settings.register_profile(
    "infercts",
    max_examples=12,
    deadline=None,
    database=None,
    derandomize=False,
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("infercts"), max_examples=500)
# The plugin gives this one a fresh seed, and a time budget in place of a number of examples.
settings.register_profile("nightly", settings.get_profile("infercts"))
settings.load_profile("infercts")
