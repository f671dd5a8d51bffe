"""The command that runs one case again as it ran here: on that card, with those switches."""

import os
import shlex
from collections.abc import Mapping

from infercts.backends import DEFAULT_BACKEND
from infercts.harness.cases.watchdog import BUILD_TIMEOUT, CASE_TIMEOUT
from infercts.harness.session.asking import REHEARSED_BY_DEFAULT
from infercts.harness.session.option_values import serving_options
from infercts.harness.session.run import Run
from infercts.protocol import Condition
from infercts.results.privacy import HIDDEN, switch_value
from infercts.results.text import bounded
from infercts.targets import FOLDER_VARIABLE, PORTABLE
from infercts.targets.detect import VISIBILITY_VARIABLES


def rerun_command(
    run: Run, case_id: str, *extra: str, variables: Mapping[str, str | None] | None = None
) -> str:
    """`variables` are those of the worker that ran the case, if that is another process."""
    names = [*run.backend.switches, FOLDER_VARIABLE]
    names += (
        VISIBILITY_VARIABLES if run.machine.card else ["TRITON_INTERPRET"] * run.machine.hides_gpu
    )
    values = {name: switch_value(name, os.environ.get(name)) for name in names}
    settings = [
        f'{name}="${name}"' if value == HIDDEN else f"{name}={shlex.quote(value)}"
        for name, value in (values | dict(variables or {})).items()
        if value is not None
    ]
    own = [f"--backend={run.backend.name}"] * (run.backend.name != DEFAULT_BACKEND)
    own += [f"--seed={run.seed}"] * bool(run.seed)
    card = run.machine.card
    if (target := (*run.named, PORTABLE)[0]) != PORTABLE:
        if card and card.target.name == target:
            own.append(f"--target={target}")
        elif card or target != REHEARSED_BY_DEFAULT[0]:
            own += [f"--target={target}", "--rehearse"]
    command = [
        "infercts",
        "check",
        *own,
        "--",
        f"--case={case_id}",
        *_options(run, case_id),
        *extra,
    ]
    return bounded(" ".join([*settings, shlex.join(command)]))


def _options(run: Run, case_id: str) -> list[str]:
    option = run.config.option
    options = [f"--without={it.value}" for it in Condition if it in run.without]
    limits = (CASE_TIMEOUT, option.case_timeout), (BUILD_TIMEOUT, option.build_timeout)
    options += [f"{limit}={seconds:g}" for limit, seconds in limits if seconds]
    if case_id.startswith("suite/regressions/"):
        options += [f"--regressions={path}" for path in option.regressions]
    if case_id.startswith("suite/own/"):
        options += [f"--cases={path}" for path in option.cases]
    if case_id.startswith("suite/memory/"):
        options += [f"--allocator-logs={path}" for path in option.allocator_logs]
    if case_id.startswith("suite/perf/") and option.baseline:
        options.append(f"--baseline={option.baseline}")
    if case_id.startswith(("suite/models/", "suite/perf/")):
        options += [f"--model={path}" for path in option.model] + serving_options(option)
    return options
