"""Sums a case up in one line, by which failing cases are compared with passing ones."""

from typing import Any

from msgspec import to_builtins

from suite.common.case import ServingCase

_MOST_LISTED = 4


def inputs_of(case: ServingCase) -> str:
    """Of a settled case: its features as words, and its sizes and other fields as name=value.

    A field that has its default is left out.
    """
    needs = case.needs
    found: dict[str, Any] = dict.fromkeys([*needs.features, *needs.formats], True)
    found |= {"dtype": needs.dtype, "head_size": needs.head_size, "page_size": needs.page_size}
    found |= needs.sizes
    for name, value in to_builtins(case).items():
        if name != "seed":
            found |= {key: it for key, it in _summed_up(name, value).items() if key not in found}
    return " ".join(
        name if value is True else f"{name}={_text(value)}"
        for name, value in found.items()
        if value is not None and value is not False
    )


def _summed_up(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {}
    if name == "requests" and value:
        new, ends = zip(*value, strict=True)
        return {name: len(value), "query_len": max(new), "seq_len": max(ends)}
    if isinstance(value, list | tuple) and value and all(type(it) is int for it in value):
        if name == "lengths" or len(value) > _MOST_LISTED:
            return {f"number_of_{name}": len(value), f"largest_of_{name}": max(value)}
    elif isinstance(value, list | tuple) and name not in ("off", "also"):
        return {name: value} if len(value) <= _MOST_LISTED else {f"number_of_{name}": len(value)}
    return {name: value}


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    return f"{value:.4g}" if isinstance(value, float) else "-".join(str(value).split())
