"""Gathers a model's name and shape from what llama.cpp prints about it."""

import re
from contextlib import suppress

from infercts.memory.logs.privacy import without_folder
from infercts.memory.logs.records import LoggedModel

# print_info's names, to GGUF's keys.
_PRINTED = {
    "n_ctx_train": "context_length",
    "n_embd": "embedding_length",
    "n_head": "attention.head_count",
    "n_head_kv": "attention.head_count_kv",
    "n_embd_head_k": "attention.key_length",
    "n_embd_head_v": "attention.value_length",
    "n_embd_head_k_swa": "attention.key_length_swa",
    "n_embd_head_v_swa": "attention.value_length_swa",
    "n_embd_head_k_mla": "attention.key_length_mla",
    "n_swa": "attention.sliding_window",
    "causal attn": "attention.causal",
    "n_ff": "feed_forward_length",
    "n_expert": "expert_count",
    "n_expert_used": "expert_used_count",
    "n_vocab": "vocab_size",
    "ssm_d_conv": "ssm.conv_kernel",
    "ssm_d_inner": "ssm.inner_size",
    "ssm_d_state": "ssm.state_size",
    "ssm_n_group": "ssm.group_count",
}
# Only the dump of the header has these.
_DUMPED = re.compile(
    r"block_count|nextn_predict_layers|full_attention_interval|hyper_connection\.count"
    r"|attention\.(shared_kv_layers|sliding_window_pattern|indexer\.key_length)"
    r"|ple\.(layers|ngram_size|conv_kernel)|shortconv\.l_cache|wkv\.head_size|kda\.head_dim"
    r"|token_shift_count"
)
_ZERO_MATTERS = ("attention.sliding_window", "attention.causal", "attention.head_count_kv")
_NUMBERS = re.compile(r"\d{1,10}|\[\d{1,10}(, *\d{1,10})*\]")


class ModelLines:
    def __init__(self) -> None:
        self.model = LoggedModel()
        self.is_dry = False  # it reads only the vocabulary, or only measures
        self._printed: dict[str, int | list[int]] = {}
        self._dumped: dict[str, int | list[int]] = {}

    def dumped(self, key: str, text: str) -> None:
        key = key.partition(".")[2]
        if (_DUMPED.fullmatch(key) or key in _PRINTED.values()) and _NUMBERS.fullmatch(text):
            self._dumped[key] = _numbers(text)

    def printed(self, name: str, text: str) -> None:
        if name == "arch":
            self.model.architecture = text
        elif name == "general.name":
            self.model.name = without_folder(text)
        elif name in ("file type", "model ftype"):
            self.model.quant = text
        elif name in ("file size", "model size"):
            if size := re.match(r"(\d{1,9}\.\d+) ([GM])iB", text):
                self.model.mib = round(float(size[1]) * (1024 if size[2] == "G" else 1), 2)
        elif name in ("vocab_only", "no_alloc"):
            self.is_dry |= text == "1"
        elif name in (*_PRINTED, "n_layer", "n_layer_all", "n_embd_k_gqa") and _NUMBERS.fullmatch(
            text
        ):
            self._printed[name] = _numbers(text)

    def finished(self) -> LoggedModel:
        printed = self._printed
        shape = self._dumped | {key: printed[n] for n, key in _PRINTED.items() if n in printed}
        trunk, blocks = printed.get("n_layer"), printed.get("n_layer_all")
        if isinstance(trunk, int):
            shape.setdefault("block_count", blocks or trunk)
            if isinstance(blocks, int):
                shape["nextn_predict_layers"] = blocks - trunk
        self._infer_window_pattern(shape)
        self.model.shape = {
            key: value for key, value in sorted(shape.items()) if value or key in _ZERO_MATTERS
        }
        return self.model

    def _infer_window_pattern(self, shape: dict[str, int | list[int]]) -> None:
        """The dump cuts the pattern short, but windowed layers may show by their head size."""
        rows, heads = self._printed.get("n_embd_k_gqa"), shape.get("attention.head_count_kv", 0)
        key = shape.get("attention.key_length_swa")
        if (
            isinstance(rows, list)
            and isinstance(key, int)
            and key != shape.get("attention.key_length")
        ):
            by_layer = heads if isinstance(heads, list) else [heads] * len(rows)
            with suppress(ValueError):
                shape["attention.sliding_window_pattern"] = [
                    int(row == count * key) for row, count in zip(rows, by_layer, strict=True)
                ]


def _numbers(text: str) -> int | list[int]:
    return [int(part) for part in text[1:-1].split(",")] if text[0] == "[" else int(text)
