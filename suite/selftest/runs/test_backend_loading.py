"""Naming a backend, and declaring its scope."""

import sys
from importlib.metadata import EntryPoint

import pytest

from infercts import Scope, backends
from infercts.backends import load_backend
from infercts.errors import InputError

pytestmark = pytest.mark.selftest


@pytest.fixture
def load_source(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])

    def load(source, attribute=""):
        path = tmp_path / "reference.py"  # a name that is already imported
        path.write_text(source)
        return load_backend(f"{path}{attribute}")

    return load


def test_entry_point_comes_after_built_in_names(monkeypatch):
    value = "suite.selftest.backends.faulty:Narrow"
    points = [EntryPoint(name, value, "infercts.backends") for name in ("acme", "builtin")]
    monkeypatch.setattr(backends, "entry_points", lambda group: points)
    assert list(load_backend("acme").scopes) == ["paged_attention"]
    assert "sconv" in load_backend("builtin").scopes


def test_helpers_with_common_names_are_no_operations(load_source):
    helpers = "quantize = lambda x: x\nrope = lambda x, table: x\nexperts = 8\n"
    lookalikes = "dequantize = rms_norm = k_store = flash_attention = lambda a, b: a\n"
    assert list(load_source(f"{helpers}{lookalikes}topk = print").scopes) == ["topk"]


def test_operation_with_a_common_name_is_known_by_its_arguments_or_its_family(load_source):
    source = "rope = lambda q, k, positions, table, rotation: 0\n"
    source += "quantize = lambda x: 0\nscaled_matmul = print"
    assert set(load_source(source).scopes) == {"rope", "quantize", "scaled_matmul"}


def test_scope_may_be_a_plain_dict(load_source):
    supports = "{'sconv': {'dtypes': ['bfloat16'], 'page_sizes': range(4, 6), 'without': {'silu'}}}"
    loaded = load_source(f"sconv = print\nsupports = {supports}")
    want = Scope(dtypes=("bfloat16",), page_sizes=(4, 5), without=("silu",))
    assert loaded.scopes == {"sconv": want}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "has none of the operations"),
        ("import absent_library", "does not load: .*absent_library"),
        ("raise ModuleNotFoundError(name='triton')", "needs Triton"),
        ("raise SystemExit(0)", "does not load: SystemExit"),
        ("import pytest; pytest.importorskip('absent_library')", "does not load: Skipped"),
        ("def broken(", "does not load: SyntaxError"),
        ("sconv = print; supports = ['sconv']", "must map operation names"),
        ("sconv = print; supports = {'conv': {}}", "unknown operation 'conv'"),
        ("sconv = print; supports = {'sconv': {'without': ['sinks']}}", "unknown feature.*'sinks'"),
        ("sconv = print; supports = {'sconv': {'dtypes': ['int8']}}", "int8"),
        ("sconv = print; supports = {'sconv': {'dtypes': []}}", "empty dtypes"),
        ("sconv = print; supports = {'sconv': {'heads': [1]}}", "unknown field `heads`"),
        ("sconv = print; supports = {'sconv': {'sizes': {'tap': {'most': 4}}}}", "mean 'taps'"),
        ("sconv = print; supports = {'sconv': {'sizes': {'taps': {}}}}", "limits nothing"),
        ("sconv = print; supports = {'sconv': {'sizes': {'taps': {'most': 0}}}}", ">= 1"),
        ("sconv = print; supports = {'sconv': {'roundings': ['any']}}", "no rounding of sconv"),
        ("sconv = paged_attn = print", "`paged_attn` looks like `paged_attention`"),
        ("sconv = top_k = print", "`top_k` looks like `topk`"),
        ("sconv = pagedAttention = print", "looks like `paged_attention`"),
        ("paged_attention = plan_attn = print", "looks like `plan_attention`"),
        ("scaled_matmul = quantise = print", "`quantise` looks like `quantize`"),
        ("delta_rules = print", "`delta_rules` looks like `delta_rule`"),
        ("import os as topk; sconv = print", "`topk` is a module, not a function"),
        ("sconv = print; switches = 'FAST'", "bad `switches`"),
    ],
    ids=lambda text: text[-24:],
)
def test_bad_backend_names_the_cause(load_source, source, cause):
    with pytest.raises(InputError, match=cause):
        load_source(source)


def test_missing_attribute(load_source):
    with pytest.raises(InputError, match="no attribute 'Mine'"):
        load_source("", ":Mine")


@pytest.mark.parametrize("name", ["vllm", "vllm-flash", "aiter"])
def test_absent_library_is_named(name, monkeypatch):
    for package in "vllm", "aiter", "aiter.ops":
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=r"it needs (vLLM|aiter).*not installed"):
        load_backend(name)


def test_backend_may_say_what_it_is(load_source):
    said = "version = '1.2'; switches = ['FAST']; entry_points = {'sconv': ['acme.conv']}"
    loaded = load_source(f"sconv = print; {said}")
    assert (loaded.version, loaded.switches) == ("1.2", ("FAST",))
    assert loaded.entry_points == {"sconv": ("acme.conv",)}


def test_helpers_are_not_taken_for_misnamed_operations(load_source):
    helpers = "topk_reference = _paged_attn = mxfp4_dequantize = print; mxfp4_quantize = None"
    assert list(load_source(f"topk = print; {helpers}").scopes) == ["topk"]
