"""Whether two results can be parts of one run: its shards, or before and after it was resumed."""

import msgspec

from infercts.results.records import Result, Stack


def request_differences(first: Result, second: Result) -> list[str]:
    """In the suite, and in what was asked of it."""
    ours, theirs = first.suite.digests, second.suite.digests
    parts = sorted(part for part in ours | theirs if ours.get(part) != theirs.get(part))
    found = [f"the suite differs in {', '.join(parts)}"] if parts else []
    return found + _differences(_request(first), _request(second))


def stack_differences(first: Stack, second: Stack) -> list[str]:
    """Another card of the same model will do, since a job seldom gets the same machine twice."""
    return _differences(_software(first), _software(second))


def _request(result: Result) -> dict[str, object]:
    selection = msgspec.structs.asdict(result.selection)
    return {f"the selection's {name}": value for name, value in selection.items()} | {
        "the result's format": result.format,
        "--without": result.conditions_off,
        "--model": [f"{model.name} ({model.digest[:8]})" for model in result.models],
        "the number of shards": result.shard and result.shard.count,
    }


def _software(stack: Stack) -> dict[str, object]:
    known = {name: it for name, it in stack.described().items() if name not in ("host", "card_id")}
    device = stack.device and {"arch": stack.device.arch, "units": stack.device.compute_units}
    return {**known, **(device or {}), "seed": stack.seed}


def _differences(first: dict[str, object], second: dict[str, object]) -> list[str]:
    def shown(value: object) -> str:
        text = ", ".join(value) if isinstance(value, list) else "" if value is None else str(value)
        return text[:200] or "none"

    return [
        f"{name.replace('_', ' ') if name.islower() else name} is {shown(second.get(name))}, "
        f"not {shown(first.get(name))}"
        for name in first | second
        if first.get(name) != second.get(name)
    ]
