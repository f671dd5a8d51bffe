"""--model: what is read from a user's files, and what the cases made from that catch."""

import json

import gguf
import pytest

from infercts.errors import InputError
from infercts.harness.cases.rig import CaseFailure
from infercts.memory.catalog import catalog_by_id
from infercts.models import needs, read_model
from infercts.models.gguf import shapes_of_header
from infercts.models.shapes import Attention, Convolution, Indexer
from infercts.provenance import KIT
from suite.attention.operations import ATTENTION
from suite.common.operation import check
from suite.naming import named

pytestmark = pytest.mark.selftest

LLAMA = {
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": None,
}
INDEXED = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 512}
BOTH = ["sliding_attention", "full_attention"]


def full(heads=(32, 8), head_size=(128, 128), **fields):
    return Attention(heads=heads, head_size=head_size, **fields)


def window(size, **fields):
    return full(name="window", window=size, **fields)


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (tmp_path / "my model").mkdir(exist_ok=True)
        (tmp_path / "my model" / "config.json").write_text(json.dumps(LLAMA | changes))
        return tmp_path / "my model" / "config.json"

    return write


@named(
    "fields_and_layers",
    {
        "llama": ({}, [full()]),
        "window-turned-off": ({"sliding_window": 4096, "use_sliding_window": False}, [full()]),
        "mistral": ({"sliding_window": 4096, "model_type": "mistral"}, [window(4096)]),
        "gpt-oss": (
            {"model_type": "gpt_oss", "sliding_window": 128, "layer_types": BOTH},
            [full(sinks=True), window(128, sinks=True)],
        ),
        "gemma-2": (
            {"sliding_window": 9, "attn_logit_softcapping": 50, "query_pre_attn_scalar": 256},
            [full(softcap=50, scale=1 / 16), window(9, softcap=50, scale=1 / 16)],
        ),
        "per-layer": (
            {
                "sliding_window": 9,
                "layer_types": BOTH,
                "per_layer_config": {"01": {"head_dim": 64}},
            },
            [window(9), full(head_size=(64, 64))],
        ),
        "nested": ({"text_config": {"num_key_value_heads": 4}}, [full(heads=(32, 4))]),
        "multi-query": ({"multi_query": True}, [full(heads=(32, 1))]),
        "latent": (
            {
                "kv_lora_rank": 512,
                "qk_nope_head_dim": 128,
                "qk_rope_head_dim": 64,
                "v_head_dim": 128,
            },
            [full((32, 32), (192, 128))],
        ),
    },
)
def test_layers_of_a_config(config, fields_and_layers):
    fields, layers = fields_and_layers
    assert list(read_model(config(**fields)).attention) == layers


def test_serving_options_change_the_shapes_and_the_name(config):
    model = read_model(config(sconv_kernel_size=4).parent, tp=2, kv_dtype="FP8", max_len="32k")
    assert (model.name, model.fp8_cache, model.max_len) == (
        "my-model-tp2-fp8-len32768",
        True,
        32768,
    )
    assert model.attention == (full(heads=(16, 4)),)
    assert model.convolutions == tuple(Convolution(heads=4, width=w, taps=4) for w in (128, 512))
    assert read_model(config(), tp=16).attention == (full(heads=(2, 1)),)


def test_what_is_needed_and_not_tested(config):
    assert read_model(config()).untested == (needs.ALWAYS,)
    hybrid = {"num_experts": 8, "linear_conv_kernel_dim": 4, "compress_ratios": [0, 2, 4]}
    model = read_model(config(**hybrid, **INDEXED), tp=2, max_len="2m")
    assert model.indexer == Indexer(heads=32, head_size=128, k=512, ratios=(2,))
    assert {needs.EXPERTS, needs.RECURRENT, needs.SPARSE, needs.COLLECTIVES} < {*model.untested}
    assert {"compression by 4", "contexts of more than 1048576 tokens"} < {*model.untested}


@pytest.mark.parametrize(
    ("name", "layers", "need"),
    [
        (
            "gpt-oss-20b",
            [
                window(128, heads=(64, 8), head_size=(64, 64), sinks=True),
                full((64, 8), (64, 64), sinks=True),
            ],
            needs.EXPERTS,
        ),
        ("glm-4.7-flash", [full((20, 20), (256, 256))], needs.LATENT),
        ("nemotron-3-nano-30b-a3b", [full((32, 2))], needs.RECURRENT),
    ],
    ids=["gpt-oss", "glm", "nemotron"],
)
def test_layers_of_a_real_header(name, layers, need):
    model = shapes_of_header(catalog_by_id()[name].variants[0].model.header, name)
    assert list(model.attention) == layers
    assert need in model.untested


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
        ({}, {"tp": 0}, "--tp is 0"),
        ({}, {"kv_dtype": "q8_0"}, "unknown --kv-dtype 'q8_0'"),
        ({}, {"max_len": "long"}, "--max-len is 'long'"),
        ({"num_attention_heads": None}, {}, "config.json: it gives no `num_attention_heads`"),
        ({"head_dim": -1}, {}, r"config.json: .* at `\$.head_dim`"),
        ({"num_key_value_heads": 5}, {}, "32 query and 5 KV heads .* cannot be right"),
        ({"is_encoder_decoder": True}, {}, "no causal decoder"),
    ],
)
def test_bad_input_names_its_cause(config, changes, options, cause):
    with pytest.raises(InputError, match=cause):
        read_model(config(**changes), **options)


def test_cases_catch_a_fault_at_the_models_own_window(rig_with, config):
    model = read_model(config(hidden_size=1024, sliding_window=100), tp=8, max_len="500")
    cases = dict(ATTENTION.of_model(model))
    rig = rig_with("suite.selftest.backends.faulty:WindowTooWide")
    check(rig, ATTENTION, cases["full-verify"])
    with pytest.raises(CaseFailure, match=r"\(4, 131\).*heads=\(4, 1\).*window=100"):
        check(rig, ATTENTION, cases["window-verify"])


def test_qualify_adds_the_cases_and_lists_the_needs(qualify, config):
    options = f"--model={config(num_experts=8)}", "--tp=8", "--max-len=64"
    finished, result = qualify(*options, "--backend=torch", "--", KIT / "suite/models", "-n", "0")
    assert {case["outcome"] for case in result["cases"]} == {"passed"}
    assert all("[my-model-tp8-len64-full-" in case["id"] for case in result["cases"])
    assert f"my-model-tp8-len64: {needs.EXPERTS}" in result["not_tested"]
    assert f"Needed, but not tested:\n  my-model-tp8-len64: {needs.EXPERTS}" in finished.stdout
