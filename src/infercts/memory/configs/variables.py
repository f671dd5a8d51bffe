"""The environment variables from which llama-server takes flags."""

from collections.abc import Mapping

from infercts.errors import InputError
from infercts.memory.flag_names import OPTIONS, SWITCHES, UNMODELLED
from infercts.memory.flag_settings import MODELLED, ON_OFF, bears_on_memory, takes_value

_PREFIX = "LLAMA_ARG_"
# Of the flags that size memory, these have a variable of the same name. No other spelling works.
_AS_THE_FLAG = """
    BACKEND_SAMPLING CACHE_RAM CACHE_TYPE_K CACHE_TYPE_V CPU_MOE CTX_CHECKPOINTS CTX_SIZE DEVICE
    DOCKER_REPO DRAFT_MAX EMBEDDINGS FIT FIT_CTX FIT_TARGET FLASH_ATTN HF_FILE HF_REPO
    IMAGE_MAX_TOKENS IMAGE_MIN_TOKENS KV_OFFLOAD KV_UNIFIED KV_UNIFIED_PER_SLOT LAZY_MODE LOAD_MODE
    MAIN_GPU MMPROJ MMPROJ_AUTO MMPROJ_OFFLOAD MMPROJ_URL MODEL MODEL_URL
    MOE_CACHE_MIB MTMD_BATCH_MAX_TOKENS N_CPU_FFN N_CPU_MOE N_GPU_LAYERS N_GPU_LAYERS_DRAFT NO_HOST
    OVERRIDE_TENSOR POOLING RERANKING RPC SHARD SPEC_DRAFT_CPU_MOE SPEC_DRAFT_MODEL
    SPEC_DRAFT_N_CPU_MOE SPEC_DRAFT_N_MAX SPEC_DRAFT_N_UBATCH SPEC_TYPE SPLIT_MODE SWA_FULL
    TENSOR_SPLIT
"""
_OTHERWISE = {
    "BATCH": "--batch-size",
    "UBATCH": "--ubatch-size",
    "N_PARALLEL": "--parallel",
    "SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "SPEC_DRAFT_CACHE_TYPE_K": "--spec-draft-type-k",
    "SPEC_DRAFT_CACHE_TYPE_V": "--spec-draft-type-v",
    "CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "ENDPOINT_METRICS": "--metrics",
    "ENDPOINT_PROPS": "--props",
    "ENDPOINT_SLOTS": "--slots",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "STATIC_PATH": "--path",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
}
_UNPREFIXED = {
    "MTMD_BACKEND_DEVICE": "--mmproj-device",
    "HF_TOKEN": "--hf-token",
    "LLAMA_API_KEY": "--api-key",
}


def flag_of(variable: str) -> str | None:
    if not variable.startswith(_PREFIX):
        return _UNPREFIXED.get(variable)
    name = variable.removeprefix(_PREFIX)
    flag = "--" + name.lower().replace("_", "-")
    if name in _AS_THE_FLAG.split() or (flag in OPTIONS | SWITCHES and flag not in UNMODELLED):
        return flag
    if name.startswith("NO_") and (positive := flag_of(_PREFIX + name.removeprefix("NO_"))):
        return opposite_of(positive)
    return _OTHERWISE.get(name)


def opposite_of(flag: str) -> str | None:
    """Of a switch that comes as a pair."""
    if takes_value(flag):
        return None
    if flag in MODELLED:
        setting, value = MODELLED[flag]
        others = (name for name, meaning in MODELLED.items() if meaning == (setting, not value))
        return next(others, None)
    return negative if (negative := f"--no-{flag.lstrip('-')}") in SWITCHES else None


def flags_from(environment: Mapping[str, str], warnings: list[str]) -> dict[str, list[str]]:
    """The words that each variable adds, for those that bear on memory."""
    found = {}
    # A negative variable wins whatever its value, so those come last.
    for variable in sorted(environment, key=lambda name: (name.startswith(f"{_PREFIX}NO_"), name)):
        flag, value = flag_of(variable), environment[variable]
        if not flag and variable.startswith(_PREFIX):
            warnings.append(f"llama-server reads no variable {variable}, so it changes nothing")
        if not flag or not bears_on_memory(flag):
            continue
        opposite, state = opposite_of(flag), ON_OFF.get(value)
        if takes_value(flag):
            found[variable] = [flag, value]
        elif state == "on" or (opposite and variable.startswith(f"{_PREFIX}NO_")):
            found[variable] = [flag]
        elif opposite and state == "off":
            found[variable] = [opposite]
        elif opposite:
            raise InputError(f"llama-server refuses {variable}={value}: write true or false")
    return found
