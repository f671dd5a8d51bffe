"""Flags and launches that llama-server refuses, though older builds or this estimator take them."""

import re
from collections.abc import Sequence
from itertools import pairwise

from infercts.memory.flags import split_flags
from infercts.memory.launch import Launch, backend_of
from infercts.memory.overhead import RECORDED_BUILD
from infercts.memory.shape import Shape

_REMOVED = {
    "--no-mmap": "write --load-mode none",
    "--mmap": "write --load-mode mmap",
    "--mlock": "write --load-mode mlock, or mmap+mlock",
    "-dio --direct-io": "write --load-mode dio",
    "--draft --draft-n --draft-max": "write --spec-draft-n-max",
    "--draft-min --draft-n-min": "write --spec-draft-n-min",
    "--spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits": "use the method's own flag",
    "-cd --ctx-size-draft": "a draft takes its target's context",
    "-dt --defrag-thold": "leave it out",
    "-p --prompt -f --file": "it is a flag of llama-cli",
}
_ADVICE = {name: advice for names, advice in _REMOVED.items() for name in names.split()}
_WITHOUT_TENSOR_SPLIT = """
    bailingmoe3 bitnet clover_moe deepseek2 deepseek32 dots3note falcon-h1 flint gemma3n glm-dsa
    granitehybrid grok hy_v4 inkling2 inkling2_loop jamba kimi-k3 kimi-k31 kimi-linear laguna limite
    mamba mamba2 mellum minicpm3 minimax-01 minimax-m2 minimax-m3 mistral-large4 mistral4 mpt
    nemotron_h nemotron_h_moe olmo2 olmoe plamo2 qwen3tts t5 xing4_0 zaya1
"""


def refused_flags(words: Sequence[str]) -> list[str]:
    """A warning for each. They are still priced as they were meant."""
    refused = [(f.name, _ADVICE[f.name]) for f in split_flags(words) if f.name in _ADVICE]
    for word, following in pairwise([*words, "--end"]):
        if joined := re.match(r"(--?[A-Za-z][\w-]*)=", word):
            refused.append((f"{joined[1]}=VALUE", "put a space between a flag and its value"))
        elif word in ("-fa", "--flash-attn") and re.match(r"--?[A-Za-z]", following):
            refused.append((f"{word} without a value", f"write {word} on"))
    return [f"llama-server b{RECORDED_BUILD} refuses {what}: {advice}" for what, advice in refused]


def check_split_mode(shape: Shape, launch: Launch) -> None:
    refusal = f"llama-server refuses --split-mode {launch.split_mode}"
    if launch.split_mode == "row":
        for device in launch.devices:
            if backend_of(device) != "SYCL":
                raise shape.error(f"{refusal} on {device}: use --split-mode layer")
    if launch.split_mode == "tensor" and shape.architecture in _WITHOUT_TENSOR_SPLIT.split():
        raise shape.error(f"{refusal} for {shape.architecture}: use --split-mode layer")
