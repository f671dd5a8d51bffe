"""A campaign's trials, as text."""

from statistics import median

import msgspec

from suite.faults.fault import HERE


class Explanation(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    why: str
    equivalent: bool = False  # whether it computes the same for every input that the contract has


def explanations():
    listed = msgspec.yaml.decode((HERE / "survivors.yaml").read_bytes(), type=list[Explanation])
    return {explanation.name: explanation for explanation in listed}


def line_of(trial):
    usual = {True: "catches it", False: "misses it", None: "was not tried"}
    found = "SURVIVED"
    if catch := trial.catch:
        found = f"caught by {catch.case}, case {catch.after_cases}, after {catch.after_seconds} s"
    return f"{trial.name}\n    {found}; the usual check {usual[trial.usual_check_catches]}"


def _fraction(part, whole):
    return f"{part} of {whole} ({part / whole:.1%})" if whole else "none tried"


def _figures(title, trials):
    catches = [trial.catch for trial in trials if trial.catch]
    usual = [x.usual_check_catches for x in trials if x.usual_check_catches is not None]
    lines = [f"{title}: {_fraction(len(catches), len(trials))} caught"]
    if catches:
        cases, seconds = median(x.after_cases for x in catches), [x.after_seconds for x in catches]
        lines.append(f"  median: case {cases:g}, after {median(seconds):.1f} s")
    return lines + [f"  the usual check: {_fraction(sum(usual), len(usual))}"] * bool(usual)


def closing(named, mutants, not_compiled):
    known, lines = explanations(), []
    survivors = [trial for trial in named + mutants if not trial.catch]
    for trial in survivors:
        why = known[trial.name].why if trial.name in known else "not explained"
        lines += [f"Survived: {trial.name} ({trial.file})", f"    {why}"]
    if named:
        lines += _figures("Named faults", named)
    if mutants:
        lines += _figures("Mechanical mutants", mutants)
        same = sum(trial.name in known and known[trial.name].equivalent for trial in survivors)
        lines.append(f"  survivors that compute the same: {same}; did not compile: {not_compiled}")
    return lines
