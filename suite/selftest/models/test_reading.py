"""What is read from a config.json or a GGUF, and what is listed as not tested."""

import json
import math

import gguf
import msgspec
import pytest
from typer.testing import CliRunner

from infercts.cli.app import app
from infercts.errors import InputError
from infercts.models import Shapes, needs, read_model
from infercts.models.shapes import (
    Attention,
    Convolution,
    Delta,
    Experts,
    Formats,
    Indexer,
    Latent,
    Router,
)
from suite.memory.models import write_restored
from suite.naming import named
from suite.selftest.models.configs import (
    BOTH,
    DEEPSEEK_V3,
    DEEPSEEK_V32,
    DEEPSEEK_V41,
    GPT_OSS,
    LLAMA,
    QWEN3_5,
)

pytestmark = pytest.mark.selftest
YARN_SCALE = pytest.approx((1 + 0.1 * math.log(40)) ** 2 / math.sqrt(192))
GEMMA_4 = {"model_type": "gemma4_text", "sliding_window": 9, "layer_types": BOTH}
SEARCHED = [
    {"attention": {"n_heads_in_group": 8, "no_op": False}, "ffn": {"ffn_mult": 2.625}},
    {"attention": {"n_heads_in_group": None, "no_op": True}, "ffn": {"ffn_mult": 1.0}},
]
M3 = {"model_type": "minimax_m3", "sparse_attention_config": {"sparse_attention_freq": [0, 1, 1]}}


def full(heads=(32, 8), head_size=(128, 128), **fields):
    return Attention(heads=heads, head_size=head_size, **fields)


def window(size, **fields):
    return full(name="window", window=size, **fields)


def sizes(model):
    return {linear.name: (linear.n, linear.k) for linear in model.linears}


@named(
    "fields_and_layers",
    {
        "llama": ({}, [full()]),
        "window-turned-off": ({"sliding_window": 4096, "use_sliding_window": False}, [full()]),
        "window-in-unknown-layers": ({"sliding_window": 9}, [full(), window(9)]),
        "mistral": ({"sliding_window": 4096, "model_type": "mistral"}, [window(4096)]),
        "gpt-oss": (
            GPT_OSS | {"head_dim": 128},
            [window(128, sinks=True), full(sinks=True)],
        ),
        "gemma-2": (
            {"model_type": "gemma2", "head_dim": 128}
            | {"sliding_window": 9, "attn_logit_softcapping": 50},
            [window(9, softcap=50, scale=1 / 16), full(softcap=50, scale=1 / 16)],
        ),
        "gemma-4": (
            GEMMA_4 | {"global_head_dim": 512, "num_global_key_value_heads": 2},
            [window(9, head_size=(256, 256), scale=1), full((32, 2), (512, 512), scale=1)],
        ),
        "llama-4": ({"model_type": "llama4_text"}, [full(name="chunked", chunk=8192), full()]),
        "per-layer": (
            {
                "sliding_window": 9,
                "layer_types": BOTH,
                "per_layer_config": {"01": {"head_dim": 64}},
            },
            [window(9), full(head_size=(64, 64))],
        ),
        "listed": ({"num_key_value_heads": [8, 4]}, [full(), full((32, 4), name="full2")]),
        "nemotron": ({"num_key_value_heads": None, "block_configs": SEARCHED}, [full((32, 4))]),
        "nested": ({"text_config": {"num_key_value_heads": 4}}, [full((32, 4))]),
        "omni": ({"thinker_config": {"text_config": {"num_key_value_heads": 4}}}, [full((32, 4))]),
        "multi-query": ({"multi_query": True}, [full((32, 1))]),
        "yarn": (
            DEEPSEEK_V3,
            [full((32, 32), (192, 128), name="expanded", expanded=True, scale=YARN_SCALE)],
        ),
    },
)
def test_attention_of_a_config(model, fields_and_layers):
    fields, layers = fields_and_layers
    assert list(model(fields).attention) == layers


@named("fields", {"llama": {}, "gpt-oss": GPT_OSS, "deepseek": DEEPSEEK_V32, "qwen": QWEN3_5})
def test_no_kernel_is_left_untested_and_workers_get_the_same_shapes(model, fields):
    read = model(fields)
    assert read.untested == (needs.ALWAYS,)
    assert msgspec.convert(msgspec.to_builtins(read), Shapes) == read


def test_deepseek_on_one_of_four_cards(model):
    read = model(DEEPSEEK_V32, tp=4)
    assert sizes(read) == {
        "sparse-down": (2112, 4096),
        "q-up": (8 * 192, 1536),
        "index-q": (32 * 128, 1536),
        "index-k": (128 + 32, 4096),
        "absorb-keys": (512, 128),
        "absorb-values": (128, 512),
        "sparse-out": (4096, 8 * 128),
        "kv-up": (8 * 256, 512),
        "dense-up": (7168, 4096),
        "dense-down": (4096, 3584),
        "experts-router": (16, 4096),
        "shared-up": (1024, 4096),
        "shared-down": (4096, 512),
        "head": (256, 4096),
        "draft-join": (4096, 8192),
    }
    scale, formats = YARN_SCALE, ("plain", "v32")
    assert read.latent == (Latent(name="sparse", heads=8, scale=scale, formats=formats, k=512),)
    indexer = {"heads": 32, "head_size": 128, "k": 512, "ratios": (1,)}
    assert read.indexer == Indexer(**indexer, caches=("fp8",), rotary="first-halves")
    routing = {"score": "sigmoid", "bias": True, "scale": 2.5, "groups": 4, "kept_groups": 2}
    assert read.routers == (Router(experts=16, chosen=2, fp32_logits=True, **routing),)
    assert (read.experts[0].local, read.experts[0].width) == (16, 512)


def test_qwen_on_one_of_two_cards(model):
    read = model(QWEN3_5, tp=2)
    assert [(layer.kind, layer.count) for layer in read.layers] == [
        ("delta", 3),
        ("experts", 4),
        ("full", 1),
        ("head", 1),
    ]
    assert read.delta == (Delta(heads=(8, 16), head_size=(128, 128), state_dtype="float32"),)
    assert sizes(read)["delta-qkvz"] == (2 * 1024 + 2 * 2048, 4096)
    assert sizes(read)["full-qkv"] == ((2 * 16 + 2 * 4) * 256, 4096)  # with the output gate
    assert [(gate.width, gate.gate_width) for gate in read.gates] == [(4096, 1), (4096, 4096)]
    assert {norm.weight_offset for norm in read.norms} == {1}
    assert [(rope.head_size, rope.columns) for rope in read.ropes] == [(256, 64)]


def test_experts_are_shared_out_in_whole_blocks(model):
    layer = {"experts": 32, "local": 32, "chosen": 4, "hidden": 2880, "bias": True}
    glu, formats = {"alpha": 1.702, "beta": 1, "limit": 7}, Formats(weights="mxfp4")
    assert model(GPT_OSS, tp=8).experts == (Experts(**layer, **glu, width=384, formats=formats),)
    (whole,) = model(DEEPSEEK_V3 | {"moe_intermediate_size": 1536}, tp=8).experts
    assert (whole.local, whole.width) == (2, 1536)


def test_layers_of_deepseek_v4(model):
    read = model(DEEPSEEK_V41 | {"compress_ratios": [0, 2, 128, 2]}, max_len="64k")
    found = [(it.window, it.ratio, it.k) for it in read.latent]
    assert found == [(128, 1, None), (128, 2, 512), (128, 128, 512)]
    assert read.indexer == Indexer(
        heads=32, head_size=128, k=512, ratios=(2,), caches=("mxfp4", "fp8")
    )
    assert not read.attention
    assert {needs.COMPRESSOR, needs.HYPER_CONNECTIONS} < {*read.untested}


def test_widths_of_searched_blocks(model):
    read = model({"block_configs": SEARCHED})
    assert [activation.width for activation in read.activations] == [7168, 2816]
    assert read.untested == (needs.ALWAYS,)


def test_serving_options_change_the_shapes_and_the_name(config):
    options = {"tp": 2, "kv_dtype": "FP8", "max_len": "32k", "page_size": 64}
    model = read_model(config(sconv_kernel_size=4).parent, **options)
    assert model.name == "my-model-tp2-fp8-len32768-page64"
    assert (model.fp8_cache, model.max_len, model.page_size) == (True, 32768, 64)
    assert model.attention == (full(heads=(16, 4)),)
    assert model.convolutions == tuple(Convolution(heads=4, width=w, taps=4) for w in (128, 512))
    assert needs.COLLECTIVES in model.untested
    assert read_model(config(), tp=16).attention == (full(heads=(2, 1)),)


def test_a_page_size_beyond_the_indexers_contract_is_listed(model):
    assert model(DEEPSEEK_V32, page_size=128).indexer.page_size == 128
    small = model(DEEPSEEK_V32, page_size=16)
    assert (small.page_size, small.indexer.page_size) == (16, None)
    assert "its indexer with pages of 16 tokens; others are tested" in small.untested


@named(
    "fields_and_need",
    {
        "field": ({"clip_qkv": 8}, '"clip_qkv": 8'),
        "another-models-field": ({"attn_scale": 0.1, "hc_mult": 4}, '"attn_scale": 0.1'),
        "no-encoders-field": ({"kv_projection_rank": 8}, '"kv_projection_rank": 8'),
        "encoder": ({"vision_config": {"depth": 2}}, needs.ENCODERS),
        "false-field": ({"use_rope": False}, '"use_rope": false'),
        "field-of-another-layer": (DEEPSEEK_V3 | {"use_qk_norm": True}, '"use_qk_norm"'),
        "nested-field": ({"rope_scaling": {"twist": 2}}, '"rope_scaling.twist": 2'),
        "per-layer-field": ({"per_layer_config": {"1": {"twist": 2}}}, '"twist": 2'),
        "block-field": ({"block_configs": [{"ffn": {"moe": 2}}]}, '"block_configs.ffn.moe"'),
        "layer-type": ({"layer_types": ["full_attention", "odd"]}, 'unknown type "odd"'),
        "feed-forward-type": ({"mlp_layer_types": ["odd"]}, 'unknown type "odd"'),
        "rope-type": ({"rope_scaling": {"rope_type": "odd"}}, 'unknown type "odd"'),
        "architecture": ({"model_type": "odd"}, 'unknown architecture "odd"'),
        "activation": ({"hidden_act": "xielu"}, 'activation function "xielu"'),
        "score": (QWEN3_5 | {"scoring_func": "odd"}, '"odd" of `scoring_func`'),
        "experts": ({"num_experts": 8}, "gives no `num_experts_per_tok`"),
        "block-sparse": (M3, needs.BLOCK_SPARSE),
        "images": (GEMMA_4 | {"use_bidirectional_attention": "vision"}, needs.BIDIRECTIONAL),
        "mamba": ({"mamba_d_state": 16}, needs.RECURRENT),
        "small-latent": (DEEPSEEK_V3 | {"kv_lora_rank": 256}, needs.LATENT),
        "wide-indexer": (DEEPSEEK_V32 | {"index_topk": 4096}, "indexer, which chooses 4096"),
        "long": ({"max_position_embeddings": 2**21}, "contexts of more than 1048576 tokens"),
        "control-character": ({"a\x1b[2Jb": 1}, r'"a\u001b[2Jb"'),
    },
)
def test_what_is_not_known_is_listed(model, fields_and_need):
    fields, need = fields_and_need
    assert any(need in listed for listed in model(fields).untested)


def test_text_in_an_unknown_field_is_not_quoted(model):
    listed = model({"trained_in": "/home/me", "hub": {"token": "secret"}}).untested
    assert listed == ('the unknown field "trained_in"', 'the unknown field "hub"', needs.ALWAYS)


def test_unknown_and_sparse_layers_are_not_taken_for_plain_ones(model):
    assert not model({"layer_types": ["odd"]}).attention
    assert [layer.count for layer in model(M3).layers if layer.kind == "full"] == [1]


@pytest.mark.parametrize(
    ("name", "kinds", "need"),
    [
        ("gpt-oss-20b", {"window": 12, "full": 12, "experts": 24}, "llama.cpp's Q8_0"),
        ("glm-4.7-flash", {"latent": 47, "dense": 1, "experts": 46}, "Q4_K"),
        ("qwen3.6-35b-a3b", {"delta": 30, "full": 10, "experts": 40}, needs.THREE_AXES),
        ("nemotron-3-nano-30b-a3b", {"full": 6, "experts": 23}, needs.RECURRENT),
        ("qwen3.8-flash-next", {"delta": 36}, '"ple.ngram_size": 3'),
    ],
    ids=["gpt-oss", "glm", "qwen", "nemotron", "unknown"],
)
def test_layers_of_a_real_header(tmp_path, name, kinds, need):
    model = read_model(write_restored(tmp_path / "model.gguf", name))
    assert kinds.items() <= {layer.kind: layer.count for layer in model.layers}.items()
    assert any(need in listed for listed in model.untested)


def test_a_header_gives_the_shapes_that_its_config_does(tmp_path, model):
    header = read_model(write_restored(tmp_path / "model.gguf", "gpt-oss-20b"))
    config = model(GPT_OSS | {"num_attention_heads": 64, "vocab_size": 201088})
    for name in "attention", "linears", "routers", "experts", "ropes", "vocabulary":
        assert getattr(header, name) == getattr(config, name)


def test_gguf_is_known_by_its_contents(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "blob", "llama")
    writer.add_block_count(2)
    writer.add_embedding_length(4096)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    assert read_model(tmp_path / "blob", max_len="99").attention == (full(),)
    with pytest.raises(InputError, match="blob: it gives no context length, so pass --max-len"):
        read_model(tmp_path / "blob")


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"tp": 3}, "--tp 3 cannot share out 32 query and 8 KV heads"),
        (QWEN3_5, {"tp": 32}, "--tp 32 cannot share out 16 heads of the delta rule"),
        ({}, {"tp": 0}, "--tp is 0"),
        ({}, {"kv_dtype": "q8_0"}, "unknown --kv-dtype 'q8_0'"),
        ({}, {"max_len": "long"}, "--max-len is 'long'"),
        ({}, {"page_size": 0}, "--page-size is 0"),
        ({"num_attention_heads": None}, {}, "config.json: it gives no `num_attention_heads`"),
        ({"head_dim": -1}, {}, "config.json: `head_dim` is -1: Expected `int` >= 0"),
        ({"rope_scaling": "yarn"}, {}, '`rope_scaling` is "yarn"'),
        ({"num_key_value_heads": 5}, {}, "32 query and 5 KV heads .* cannot be right"),
        ({"num_hidden_layers": 10**6}, {}, "`num_hidden_layers` is 1000000"),
        (QWEN3_5 | {"num_experts_per_tok": 17}, {}, "cannot choose 17 of 16 experts"),
        ({"intermediate_size": 2**24}, {}, "its up matrix of 33554432 by 4096 cannot be right"),
        ({"is_encoder_decoder": True}, {}, "no causal decoder"),
        ({"use_bidirectional_attention": "all"}, {}, "no causal decoder"),
    ],
)
def test_bad_input_names_its_cause(model, changes, options, cause):
    with pytest.raises(InputError, match=cause):
        model(changes, **options)


def test_shapes_command(config):
    path = str(config(**DEEPSEEK_V32, clip_qkv=8))
    shown = CliRunner().invoke(app, ["shapes", path, "--tp=4", "--page-size=64"]).output
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert lines[0].startswith("my-model-tp4-page64: bfloat16, bfloat16 cache, up to 131072")
    assert "absorb-keys scaled_matmul N 512, K 128, for each of 8 heads, 16-bit" in lines
    assert 'the unknown field "clip_qkv": 8' in lines[lines.index("Needed, but not tested:") :]
    as_json = CliRunner().invoke(app, ["shapes", "--model", path, "--json"]).output
    assert json.loads(as_json)["vocabulary"] == LLAMA["vocab_size"]
