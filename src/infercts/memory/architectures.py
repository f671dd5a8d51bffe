"""What llama.cpp knows of an architecture, and its header does not say."""

from infercts.memory.header import Metadata

# Where the header has no pattern, one layer in so many is full and the others have the window.
# A negative period has its full layer first. llama.cpp ignores other architectures' windows.
WINDOW_PERIODS = {
    "afmoe": 4,
    "cohere2": 4,
    "cohere2moe": -4,
    "exaone-moe": 4,
    "exaone4": 4,
    "gemma-embedding": 6,
    "gemma-embedding2": 6,
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gpt-oss": 2,
    "laguna": -4,
    "limite": 4,
    "llama4": 4,
    "mellum": 4,
    "modern-bert": -3,
    "muse-glimmer": 4,
    "olmo2": 4,
    "plamo3": 8,
    "ricursive": 5,
    "smallthinker": -4,
}
_DELTA_NETS = ("qwen3next", "qwen35", "qwen35moe", "qwen4exp")
# What llama.cpp assumes where the header is silent.
DEFAULTS: dict[str, Metadata] = {
    "exaone4": {"attention.sliding_window": 4096},
    "gemma2": {"attention.sliding_window": 4096},
    "minimax-01": {"full_attention_interval": 8},
    "llama4": {"attention.sliding_window": 8192},
    **{name: {"full_attention_interval": 4} for name in _DELTA_NETS},
}
# Whatever size the header gives, unless that is 0.
FIXED_WINDOWS = {"llama4": 8192, "smallthinker": 4096}
GEMMA3N_CACHED_LAYERS = 20
EXAONE4_WINDOWED_BLOCKS = 64  # its other sizes ignore their window

# These have no output layer.
ENCODERS = (
    "bert",
    "eurobert",
    "jina-bert-v2",
    "jina-bert-v3",
    "modern-bert",
    "neo-bert",
    "nomic-bert",
    "nomic-bert-moe",
)
WITHOUT_LOGITS = (*ENCODERS, "gemma-embedding", "gemma-embedding2")
# Any other architecture gets a cache, even if its header says that attention is not causal.
WITHOUT_CACHE = (*WITHOUT_LOGITS, "dream", "llada", "llada-moe", "rnd1")
# Every layer has the window, and most also keep the whole context in compressed form.
COMPRESSING = ("deepseek4", "deepseek41")
# The target's cache has room for the MTP head's block too, whether or not that is loaded.
CACHING_THEIR_HEADS = (*COMPRESSING, "bailingmoe3")
# A draft model that is all MTP head, and reads its target's cache.
ASSISTANT = "gemma4-assistant"
# Keys in each cell of the indexer's cache: a raw and a pooled one, and glm5-next's gate.
INDEXER_KEYS = {"qwen4exp": 2, "glm5-next": 3}
# In these, a layer may take an earlier one's choice of keys, and then has no indexer's cache.
SHARING_INDEXERS = (
    "dots3note",
    "glm-dsa",
    "glm5-next",
    "hy_v4",
    "kimi-k31",
    "minimax-m3",
    "mistral-large4",
)
HEADS_WITHOUT_INDEXER = ("deepseek32", "dots3note", "glm-dsa")
GLM_SHARES_INDEXERS_FROM = 2**20  # tokens of trained context, which is how GLM 5.2 is told apart
WITHOUT_FLASH_ATTENTION = ("grok",)
# Their scores get a bias by position, which flash attention cannot add.
BIASED_SCORES = ("inkling2", "inkling2_loop")

# Small models of these were launched on a CPU, and their logs are in fixtures/allocator/cpu.
CHECKED_ON_CPU = (
    "bailingmoe3",
    "bert",
    "deepseek4",
    "deepseek41",
    "dream",
    "gemma-embedding",
    "gemma4",
    "gemma4-assistant",
    "glm-dsa",
    "glm5-next",
    "kimi-k3",
    "llada",
    "llama4",
    "minimax-m2",
    "minimax-m3",
    "mistral-large4",
    "nomic-bert",
    "qwen3next",
    "qwen3vl",
)
