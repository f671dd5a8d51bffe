"""Models to price: the recorded ones' stored headers, and small GGUFs that llama.cpp can load."""

import math
from functools import cache
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from infercts.harness.card_memory.empty_models import write_gguf, write_header
from infercts.memory import catalog
from infercts.memory.estimate import Files, estimate
from infercts.memory.flags import read_flags
from infercts.memory.header import SUFFIX, read_stored
from infercts.memory.model import Model

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
HEADER_FOLDERS = (FIXTURES / "models", catalog.FOLDER)
HEADERS = {
    path.name.removesuffix(SUFFIX): path
    for folder in HEADER_FOLDERS
    for path in sorted(folder.glob(f"*{SUFFIX}"))
}

BLOCKS, WIDTH, HEADS, KV_HEADS, HEAD, INNER, VOCABULARY = 4, 256, 4, 2, 64, 512, 32768


@cache
def stored_model(name):
    return Model(read_stored(HEADERS[name]))


def price(model, flags):
    """`model` is a Model, or the name of a stored one."""
    model = stored_model(model) if isinstance(model, str) else model
    return estimate(Files(model), read_flags(flags.split())[0])


def total(found, kind, buffer=None):
    return sum(a.size for a in found.allocations if a.kind == kind and buffer in (None, a.buffer))


def small_metadata(experts=0):
    return {
        "block_count": BLOCKS,
        "context_length": 65536,
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **({"expert_count": experts, "expert_used_count": 2} if experts else {}),
    }


def small_tensors(experts=0, vocabulary=VOCABULARY):
    """Each name's shape, the row first, and its type."""
    suffix, stack = ("_exps", (experts,)) if experts else ("", ())
    block = {
        "attn_norm": (WIDTH,),
        "attn_q": (WIDTH, HEADS * HEAD),
        "attn_k": (WIDTH, KV_HEADS * HEAD),
        "attn_v": (WIDTH, KV_HEADS * HEAD),
        "attn_output": (HEADS * HEAD, WIDTH),
        "ffn_norm": (WIDTH,),
        **({"ffn_gate_inp": (WIDTH, experts)} if experts else {}),
        f"ffn_gate{suffix}": (WIDTH, INNER, *stack),
        f"ffn_up{suffix}": (WIDTH, INNER, *stack),
        f"ffn_down{suffix}": (INNER, WIDTH, *stack),
    }
    shapes = {"token_embd": (WIDTH, vocabulary), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{n}.{name}": shape for n in range(BLOCKS) for name, shape in block.items()}
    return {
        f"{name}.weight": (shape, Type.Q8_0 if len(shape) > 1 else Type.F32)
        for name, shape in shapes.items()
    }


def write_small(path, experts=0, vocabulary=0):
    """A llama.cpp server can load it if it is given the `vocabulary`."""
    return write_gguf(path, "llama", small_metadata(experts), small_tensors(experts), vocabulary)


def write_restored(path, name, vocabulary=0):
    """A stored header as a GGUF of the model's full size."""
    return write_header(path, stored_model(name).header, vocabulary)


def write_shards(folder, count):
    tensors = list(small_tensors().items())
    each = math.ceil(len(tensors) / count)
    return [
        write_gguf(
            folder / f"small-{number + 1:05}-of-{count:05}.gguf",
            "llama",
            {} if number else small_metadata(),
            dict(tensors[number * each :][:each]),
            general={"split.no": number, "split.count": count, "split.tensors.count": len(tensors)},
        )
        for number in range(count)
    ]
