"""The formats that a checkpoint's quantisation settings give its modules."""

import pytest

from infercts.errors import InputError
from infercts.models import needs
from infercts.models.shapes import Formats
from suite.naming import named
from suite.selftest.models.configs import BLOCK_FP8, DEEPSEEK_V3, QWEN3_5

pytestmark = pytest.mark.selftest
PLAIN = Formats()
BLOCK = Formats(weights="fp8-block", activations="fp8-group")
STATIC = Formats(weights="fp8-tensor", activations="fp8-tensor", static=True)
ROWS = Formats(weights="fp8-row", activations="fp8-row")
NVFP4 = Formats(weights="nvfp4", activations="nvfp4", static=True)


def tensors(weights, inputs=None, **fields):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}} | fields


def floats(bits, strategy, **fields):
    return {"type": "float", "num_bits": bits, "strategy": strategy} | fields


def quark(operand):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": operand, "input_tensors": operand},
    }


def formats_in(model):
    return {linear.name: linear.formats for linear in model.linears}


@named(
    "settings_and_formats",
    {
        "blocks": (BLOCK_FP8, BLOCK),
        "static": ({"quant_method": "fp8", "activation_scheme": "static"}, STATIC),
        "small-blocks": (
            {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
            Formats(weights="mxfp8", activations="mxfp8"),
        ),
        "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, NVFP4),
        "rows": (tensors(floats(8, "channel"), floats(8, "token", dynamic=True)), ROWS),
        "weight-only": (tensors(floats(4, "group", group_size=32)), Formats(weights="mxfp4")),
        "quark": (
            quark({"dtype": "fp4", "qscheme": "per_group", "group_size": 32}),
            Formats(weights="mxfp4", activations="mxfp4"),
        ),
    },
)
def test_all_but_the_head_is_quantized(model, settings_and_formats):
    settings, formats = settings_and_formats
    read = model({"quantization_config": settings})
    names = "full-qkv", "full-out", "dense-up", "dense-down"
    assert formats_in(read) == dict.fromkeys(names, formats) | {"head": PLAIN}
    assert read.untested == (needs.ALWAYS,)


@pytest.mark.parametrize(
    ("pattern", "plain"),
    [
        ("model.layers.*.self_attn", {"full-qkv", "full-out"}),
        ("model.language_model.layers.0.mlp*", {"dense-up", "dense-down"}),
        ("re:.*down_proj$", {"dense-down"}),
        (r"re:model\.layers\.0\.self_attn\.o_", {"full-out"}),
        ("qkv_proj", {"full-qkv"}),
        ("gate", set()),  # which is a router, and not `gate_proj`
        ("model.layers.01", set()),
        ("mtp.layers.0*", set()),
    ],
)
def test_excluded_modules(model, pattern, plain):
    settings = BLOCK_FP8 | {"modules_to_not_convert": [pattern]}
    found = formats_in(model({"quantization_config": settings, "num_hidden_layers": 1}))
    assert {name for name, formats in found.items() if formats == PLAIN} == plain | {"head"}


def test_projections_in_different_formats_are_not_fused(model):
    read = model({"quantization_config": BLOCK_FP8 | {"ignored_layers": ["v_proj"]}})
    found = [(it.n, it.formats) for it in read.linears if "qkv" in it.name]
    assert found == [(5120, BLOCK), (1024, PLAIN)]


def test_the_file_beside_the_config_gives_formats_and_the_cache(model):
    beside = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    fields = DEEPSEEK_V3 | {"quantization_config": None}
    unquantized = model(fields)
    read = model(fields | {"beside": beside | {"exclude_modules": ["model.layers.4*"]}})
    assert [it.formats for it in read.experts] == [NVFP4, PLAIN]  # the second drafts tokens
    assert read.fp8_cache
    assert read.digest != unquantized.digest
    assert not model(fields, kv_dtype="bf16").fp8_cache


def test_mixed_precision(model):
    layers = {"lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    for number in range(4):
        prefix = f"model.language_model.layers.{number}"
        layers[f"{prefix}.mlp.experts"] = {"quant_algo": "NVFP4"}
        layers[f"{prefix}.linear_attn.out_proj"] = {"quant_algo": "FP8"}
    read = model(
        QWEN3_5 | {"beside": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    )
    quantized = {name: formats for name, formats in formats_in(read).items() if formats != PLAIN}
    assert quantized == {"delta-out": STATIC, "head": Formats(weights="nvfp4")}
    assert [it.formats for it in read.experts] == [NVFP4]


def test_requantized_experts_leave_the_rest_in_fp8(model):
    layers = {f"layers.{number}.mlp.experts": {"quant_algo": "NVFP4"} for number in range(4)}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": ["*attn*"]}
    read = model(DEEPSEEK_V3 | {"quantization_config": BLOCK_FP8 | settings, "expert_dtype": "fp4"})
    assert formats_in(read)["q-up"] == BLOCK
    assert [it.formats for it in read.experts] == [NVFP4, Formats(weights="mxfp4")]


@pytest.mark.parametrize(
    ("settings", "need"),
    [
        ({"quant_method": "awq", "bits": 4}, 'weights in the quantisation "awq"'),
        (tensors({"type": "int", "num_bits": 4, "group_size": 32}), "in int4 (groups of 32)"),
        ({"quant_algo": "W4A8_AWQ"}, 'weights in "W4A8_AWQ"'),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "fp8 blocks of [64, 64]"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, 'its cache in "nvfp4"'),
        (BLOCK_FP8 | {"transform_config": {"a": 1}}, '"quantization_config.transform_config"'),
    ],
)
def test_other_schemes_are_listed(model, settings, need):
    assert any(need in listed for listed in model({"quantization_config": settings}).untested)


def test_bad_settings_name_their_cause(model, config):
    with pytest.raises(InputError, match=r'"re:\(" is no regular expression'):
        model({"quantization_config": BLOCK_FP8 | {"ignore": ["re:("]}})
    config().with_name("hf_quant_config.json").write_text("{")
    with pytest.raises(InputError, match=r"hf_quant_config\.json: it is neither"):
        model({})
