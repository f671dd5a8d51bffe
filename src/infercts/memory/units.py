"""Sizes: units, rounding, and what ggml's element types take."""

import re

MIB, GIB = 2**20, 2**30
FLOAT = 4

# ggml's type id: (name, elements a block, bytes a block). Importing gguf's table would load numpy.
TENSOR_TYPES = {
    0: ("f32", 1, 4),
    1: ("f16", 1, 2),
    2: ("q4_0", 32, 18),
    3: ("q4_1", 32, 20),
    6: ("q5_0", 32, 22),
    7: ("q5_1", 32, 24),
    8: ("q8_0", 32, 34),
    10: ("q2_k", 256, 84),
    11: ("q3_k", 256, 110),
    12: ("q4_k", 256, 144),
    13: ("q5_k", 256, 176),
    14: ("q6_k", 256, 210),
    16: ("iq2_xxs", 256, 66),
    17: ("iq2_xs", 256, 74),
    18: ("iq3_xxs", 256, 98),
    19: ("iq1_s", 256, 50),
    20: ("iq4_nl", 32, 18),
    21: ("iq3_s", 256, 110),
    22: ("iq2_s", 256, 82),
    23: ("iq4_xs", 256, 136),
    24: ("i8", 1, 1),
    25: ("i16", 1, 2),
    26: ("i32", 1, 4),
    27: ("i64", 1, 8),
    28: ("f64", 1, 8),
    29: ("iq1_m", 256, 56),
    30: ("bf16", 1, 2),
    34: ("tq1_0", 256, 54),
    35: ("tq2_0", 256, 66),
    39: ("mxfp4", 32, 17),
    40: ("nvfp4", 64, 36),
    41: ("q1_0", 128, 18),
    42: ("q2_0", 64, 18),
    43: ("f8_e4m3", 1, 1),
}
CACHE_TYPES = ("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_BLOCKS = {name: (elements, size) for name, elements, size in TENSOR_TYPES.values()}


def block_elements(type_name: str) -> int:
    return _BLOCKS[type_name][0]


def is_quantized(type_name: str) -> bool:
    return block_elements(type_name) > 1


def bytes_of(type_name: str, elements: int) -> int:
    block, size = _BLOCKS[type_name]
    return elements * size // block


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def mib(size: float) -> float:
    """As llama.cpp prints it."""
    return round(size / MIB, 2)


def token_count(text: str) -> int | None:
    """`131072`, `131,072` or `128k`."""
    found = re.fullmatch(
        r"([0-9]{1,10}|[0-9]{1,3}(?:[,_][0-9]{3})+) ?([km]?)", text.strip().lower()
    )
    if not found:
        return None
    return int(re.sub("[,_]", "", found[1])) * {"": 1, "k": 2**10, "m": 2**20}[found[2]]
