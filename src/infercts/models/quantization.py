"""The format of each module of a checkpoint, from its quantisation settings."""

import re
from collections.abc import Iterable
from typing import Any

from infercts.models.fields import Fields, shown
from infercts.models.shapes import Formats

# Formats, or the name of a scheme that the suite has no format for.
Scheme = Formats | str

_BLOCK = Formats(weights="fp8-block", activations="fp8-group")
_ROWS = Formats(weights="fp8-row", activations="fp8-row")
_STATIC = Formats(weights="fp8-tensor", activations="fp8-tensor", static=True)
_MXFP8 = Formats(weights="mxfp8", activations="mxfp8")
_MODELOPT = {
    "FP8": _STATIC,
    "FP8_PER_CHANNEL_PER_TOKEN": _ROWS,
    "FP8_PB_WO": _BLOCK,
    "W8A16_FP8": Formats(weights="fp8-tensor"),
    "NVFP4": Formats(weights="nvfp4", activations="nvfp4", static=True),
    "W4A16_NVFP4": Formats(weights="nvfp4"),
    "MXFP8": _MXFP8,
}
# By the element's type, and what shares a scale.
_OPERANDS = {
    ("float8", "tensor"): "fp8-tensor",
    ("float8", "channel"): "fp8-row",
    ("float8", "token"): "fp8-row",
    ("float8", "groups of 128"): "fp8-group",
    ("float8", "blocks of 128x128"): "fp8-block",
    ("float8", "groups of 32"): "mxfp8",
    ("float4", "groups of 32"): "mxfp4",
    ("float4", "groups of 16"): "nvfp4",
}
_QUARK_TYPES = {"fp8_e4m3": "float8", "fp4": "float4"}
_EXCLUSIONS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude"
_ANY = re.compile("")
# These say how the checkpoint was made or is stored.
_INERT = re.compile(
    "^(producer|version|format|fmt|quantization_status|global_compression_ratio|export|quant_mode"
    "|algo_config|pack_method|activation_scale_ub|dequantize)$"
)
# Multimodal models wrap the decoder's modules in several ways.
_WRAPPERS = re.compile(r"^((model|language_model|thinker|backbone|transformer)\.)+")
_PREFIXES = "", "model.", "model.language_model.", "language_model.model.", "backbone."
_OTHER_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("qkv_proj",)),
    "gate_proj": ("gate_up_proj", "w1"),
    "up_proj": ("gate_up_proj", "w3"),
    "down_proj": ("w2",),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), ("in_proj_qkvz",)),
    **dict.fromkeys(("in_proj_b", "in_proj_a"), ("in_proj_ba",)),
}


class _Modules:
    """Those that a list names: whole, by some of their components, by wildcards, or by `re:`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._expressions, wildcards = [], []
        for pattern in patterns:
            if not pattern.startswith("re:"):
                wildcards.append(_WRAPPERS.sub("model.", pattern).removesuffix(".weight"))
                continue
            try:
                self._expressions.append(re.compile(pattern[3:]))
            except re.error as problem:
                raise ValueError(f"{shown(pattern)} is no regular expression: {problem}") from None
        either = "|".join(".*".join(map(re.escape, re.split(r"\*+", it))) for it in wildcards)
        self._wildcards = re.compile(rf"(?:^|\.)(?:{either})(?:$|\.)")

    def __contains__(self, module: str) -> bool:
        parent, dot, leaf = module.rpartition(".")
        names = [parent + dot + name for name in (leaf, *_OTHER_NAMES.get(leaf, ()))]
        return any(self._wildcards.search(f"model.{name}") for name in names) or any(
            expression.match(prefix + name)
            for expression in self._expressions
            for name in names
            for prefix in _PREFIXES
        )


class Quantization:
    def __init__(self, model: Fields, beside: dict[str, Any]) -> None:
        """`beside` is the contents of hf_quant_config.json."""
        name = "quantization_config"
        own = model.get(dict[str, Any], name, "compression_config") or {}
        given: dict[str, Any] = {}
        for part in own, beside:
            inner = Fields(part).get(dict[str, Any], "quantization") or {}
            given |= {key: value for key, value in (part | inner).items() if value is not None}
        config = model.inner(name, given)
        config.skip_matching(_INERT)
        config.skip("quantization")
        self._excluded = _Modules(it for key in _EXCLUSIONS for it in config.texts(key))
        self._named: list[tuple[_Modules, Scheme]] = []
        self._usual: Scheme = Formats()
        self._experts: Scheme | None = None
        self.cache = _cache(config)  # "" for the model's own type

        method = config.text("quant_method").lower()
        # A converter may requantise some modules of an fp8 checkpoint, and leave the rest in fp8.
        self._is_requantized = method == "fp8" and "quantized_layers" in config
        if config.text("quant_algo"):
            self._usual = _fp8(config) if method == "fp8" else Formats()
            self._modelopt(config)
        elif "config_groups" in config:
            self._compressed_tensors(config)
        elif method == "quark":
            self._quark(config)
        elif method == "fp8":
            self._usual = _fp8(config)
        elif method in ("mxfp4", "gpt_oss_mxfp4"):
            self._experts = Formats(weights="mxfp4")
        elif given:
            unknown = f"the quantisation {shown(method)}" if method else "an unnamed quantisation"
            self._usual = {"fbgemm_fp8": _ROWS, "mxfp8": _MXFP8}.get(method, unknown)
            if self._usual == unknown:
                config.skip_matching(_ANY)
        if method == "fp8" and (
            own_type := model.text("expert_dtype") or config.text("expert_dtype")
        ):
            known = {"fp4": Formats(weights="mxfp4"), "fp8": _fp8(config)}
            self._experts = known.get(own_type, shown(own_type))

    def of(self, module: str, *, only_if_named: bool = False) -> Scheme:
        """`module` is a name such as `layers.3.self_attn.q_proj`."""
        is_excluded = module in self._excluded
        for modules, scheme in () if is_excluded else self._named:
            if module in modules:
                return scheme
        if only_if_named or (is_excluded and not self._is_requantized):
            return Formats()
        if self._experts and ".experts." in module:
            return self._experts
        return self._usual

    def _modelopt(self, config: Fields) -> None:
        def scheme(fields: Fields) -> Scheme:
            name, group = fields.text("quant_algo").upper(), fields.size("group_size")
            if "NVFP4" in name and group not in (0, 16):
                return f"NVFP4 with groups of {group}"
            return _MODELOPT.get(name, shown(name))

        config.skip("config_groups", "moe_quant_algo", "group_size")  # they repeat the rest
        by_scheme: dict[Scheme, list[str]] = {}
        layers = config.get(dict[str, dict[str, Any]], "quantized_layers") or {}
        for module, settings in layers.items():
            by_scheme.setdefault(scheme(config.inner("quantized_layers", settings)), []).append(
                module
            )
        self._named = [(_Modules(modules), its) for its, modules in by_scheme.items()]
        if not layers:
            self._usual = scheme(config)

    def _compressed_tensors(self, config: Fields) -> None:
        def operand(spec: dict[str, Any] | None) -> tuple[str, str, bool] | None:
            if not (fields := Fields(spec or {}, path="config_groups.")):
                return None
            element = f"{fields.text('type') or 'int'}{fields.size('num_bits')}"
            sharing = _sharing(fields, fields.text("strategy"), "block_structure")
            return element, sharing, fields.get(Any, "dynamic") is not True

        for name, values in config.get(dict[str, dict[str, Any]], "config_groups").items():
            group = config.inner(f"config_groups.{name}", values)
            group.skip_matching(_INERT)
            specs = (group.get(dict[str, Any], key) for key in ("weights", "input_activations"))
            scheme, targets = _scheme(*map(operand, specs)), group.texts("targets")
            self._named.append((_Modules(targets), scheme))
            if "Linear" in targets or not targets:
                self._usual = scheme

    def _quark(self, config: Fields) -> None:
        def operand(spec: Any) -> tuple[str, str, bool] | None:
            if isinstance(spec, list):
                return "several stages", "tensor", True
            if not (fields := Fields(spec or {}, path="global_quant_config.")):
                return None
            element = _QUARK_TYPES.get(fields.text("dtype"), fields.text("dtype"))
            sharing = _sharing(fields, fields.text("qscheme").removeprefix("per_"), "block_size")
            return element, sharing, not fields.flag("is_dynamic")

        def scheme(values: dict[str, Any]) -> Scheme:
            group, kind = Fields(values), dict[str, Any] | list[Any]
            return _scheme(*(operand(group.get(kind, key)) for key in ("weight", "input_tensors")))

        self._usual = scheme(config.get(dict[str, Any], "global_quant_config") or {})
        layers = config.get(dict[str, dict[str, Any]], "layer_quant_config") or {}
        self._named = [(_Modules([name]), scheme(values)) for name, values in layers.items()]


def _sharing(fields: Fields, strategy: str, block_field: str) -> str:
    if block := fields.sizes(block_field):
        return f"blocks of {'x'.join(map(str, block))}"
    group = fields.get(int, "group_size") or 0
    return f"groups of {group}" if group > 0 else strategy or "tensor"


def _scheme(weights: tuple[str, str, bool] | None, inputs: tuple[str, str, bool] | None) -> Scheme:
    """Each operand is its element type, what shares a scale, and whether that scale is static."""
    if not weights:
        return Formats()
    operands = [operand[:2] for operand in (weights, inputs) if operand]
    if not all(operand in _OPERANDS for operand in operands):
        return shown(" by ".join(f"{element} ({sharing})" for element, sharing in operands))[1:-1]
    activations = _OPERANDS[inputs[:2]] if inputs else None
    static = activations == "nvfp4" or bool(activations == "fp8-tensor" and inputs and inputs[2])
    return Formats(weights=_OPERANDS[weights[:2]], activations=activations, static=static)


def _fp8(config: Fields) -> Scheme:
    block, static = config.sizes("weight_block_size"), config.text("activation_scheme") == "static"
    power_of_two = config.text("scale_fmt") == "ue8m0"
    if "e5m2" in config.text("fmt"):
        return "fp8 e5m2"
    if block == [128, 128]:
        return Formats(weights="fp8-block", activations="fp8-group", power_of_two=power_of_two)
    if block in ([1, 32], [32, 32]) and power_of_two:
        return _MXFP8
    if block:
        return f"fp8 blocks of {shown(block)}"
    return _STATIC if static else Formats(weights="fp8-tensor", activations="fp8-row")


def _cache(config: Fields) -> str:
    given = config.get(str | dict[str, Any], "kv_cache_quant_algo", "kv_cache_scheme")
    if config.get(dict[str, Any], "kv_cache_quant_config"):  # Quark's
        return "fp8"
    if isinstance(given, dict):
        return f"{given.get('type')}{given.get('num_bits')}".replace("float", "fp")
    return str(given or "").lower().replace("none", "")
