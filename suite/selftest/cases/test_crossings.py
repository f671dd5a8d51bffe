"""The stored arrays cover their axes in any scope, and their inputs show what a kernel drops."""

from itertools import combinations, product

import msgspec
import pytest
import torch

from infercts import Limit, Scope
from reference.attention import attention
from suite.attention.operations import ATTENTION
from suite.attention.problem import Problem
from suite.common.axes import Crossing, values
from suite.common.case import Context
from suite.common.crossings import WRITE_COMMAND, ScopedAxes, array_of, composed
from suite.common.operation import context_of
from suite.families import OPERATIONS
from suite.indexer.operations import K_STORE, LAYER, TOPK
from suite.indexer.topk import draw_rows
from suite.naming import named
from suite.sconv.operations import SCONV

pytestmark = pytest.mark.selftest

each_operation = named("operation", OPERATIONS)


def rows_of(operation, *, portable=True):
    array = array_of(operation)
    rows = map(array.traits, array.rows)
    return [row for row in rows if not (portable and operation.only_on.keys() & row.values())]


def uncovered(rows, axes, size):
    return [
        dict(zip(names, classes, strict=True))
        for names in combinations(axes, size)
        for classes in {*product(*map(axes.get, names))} - {tuple(map(x.get, names)) for x in rows}
    ]


def classes_in(rows):
    return {axis: {row[axis] for row in rows} for axis in rows[0]}


def assert_covering(rows, axes, main):
    assert not uncovered(rows, axes, 2)
    assert not uncovered(rows, {name: axes[name] for name in main}, 3)


@each_operation
def test_array_has_all_pairs_and_main_triples(operation):
    axes = {name: list(axis) for name, axis in operation.axes.items()}
    assert array_of(operation).axes == axes, f"run `{WRITE_COMMAND} {operation.name}`"
    portable = {name: set(labels) - operation.only_on.keys() for name, labels in axes.items()}
    assert_covering(rows_of(operation), portable, operation.crossing.main)
    assert_covering(rows_of(operation, portable=False), axes, operation.crossing.main)


@each_operation
def test_nightly_rows_are_further_ones(operation):
    array = array_of(operation)
    assert len(set(array.nightly) - set(array.rows)) > len(array.rows)


@each_operation
def test_crossing_can_be_saved_and_read_back(operation):
    for row in rows_of(operation)[::10]:
        case = composed(operation, row)
        assert msgspec.convert(msgspec.to_builtins(case), type(case)) == case


def narrowed(rig, operation, scope):
    context = Context(rig.backend, scope, rig.target)
    axes = ScopedAxes(operation, context)
    rows = [axes.narrowed(row, number) for number, row in enumerate(rows_of(operation))]
    assert all(operation.fits(axes.case(row), context) for row in rows)
    return axes, rows


def test_narrow_scope_gets_a_whole_array_of_its_own(rig):
    scope = Scope(
        dtypes=("float16",),
        head_sizes=(64, 160, (576, 512)),
        page_sizes=(32,),
        sizes={"group": Limit(most=8), "requests": Limit(most=128)},
        without=("prefill", "sinks", "reuse"),
    )
    axes, rows = narrowed(rig, ATTENTION, scope)
    classes = classes_in(rows)
    assert classes["head size"] == {"64", "160", "(576, 512)"}
    assert classes["step"] == {"decode", "uniform-multi-query", "multi-query"}
    assert classes["group"] == {"1", "2", "4", "7", "8"}
    assert_covering(rows, classes, ATTENTION.crossing.main)
    pairs = {pair for row in rows for pair in combinations(row.items(), 2)}
    assert axes.combinations().pairs == len(pairs)


def test_feature_is_left_out_even_where_one_row_would_not_use_it(rig):
    _, rows = narrowed(rig, TOPK, Scope(without=("negative-lengths",)))
    assert classes_in(rows)["lengths"] == {"equal", "ragged", "around-k"}


def test_large_head_of_a_scope_takes_the_place_of_a_large_one(rig):
    _, rows = narrowed(rig, ATTENTION, Scope(head_sizes=(64, 128, 512)))
    pairs = zip(rows_of(ATTENTION), rows, strict=True)
    assert {now["head size"] for was, now in pairs if was["head size"] == "256"} == {"512"}


def test_rows_keep_to_a_limit_that_classes_break_together(rig):
    _, rows = narrowed(rig, ATTENTION, Scope(sizes={"heads": Limit(most=64, when="sinks")}))
    assert {"sinks", "no-sinks"} == {row["sinks"] for row in rows if row["KV heads"] == "32"}
    _, rows = narrowed(rig, SCONV, Scope(page_sizes=(4,)))
    assert classes_in(rows)["taps"] == {"1", "2", "3", "4"}


def test_layout_of_one_target_stands_in_where_the_scope_has_no_other(rig):
    _, rows = narrowed(rig, K_STORE, Scope(without=("natural",)))
    assert classes_in(rows)["layout"] == {"preshuffled"}


@pytest.mark.slow
def test_search_completes_an_array_that_is_too_short():
    covering = pytest.importorskip("suite.common.covering")
    axes = {"heads": values("heads", 1, 2, 3), "taps": values("taps", 1, 2, 3)}
    axes |= {"width": values("width", 1, 2, 3), "gain": values("gain", 1, 2)}
    crossing = Crossing(rows=5, main=("heads", "taps", "width"), cost=lambda case: case.heads / 2)
    small = type(SCONV)(**vars(SCONV) | {"axes": axes, "crossing": crossing})
    array = covering.Planner(small).array()
    assert_covering(list(map(array.traits, array.rows)), array.axes, crossing.main)


def attention_faults(problem, request):
    """The oracle's arguments for a request's last token, and those of kernels that drop a thing."""
    case = problem.case
    stored = problem.k[request].double(), problem.v[request].double()
    whole = stored[0] * (problem.k_descale or 1), stored[1] * (problem.v_descale or 1)
    first = case.first_visible(len(stored[0]) - 1) if case.chunk else 0
    stored, (k, v) = [x[first:] for x in stored], [x[first:] for x in whole]
    q = problem.q[request][-1:].double()
    right = {"q": q * (problem.q_descale or 1), "k": k, "v": v, "dtype": problem.dtype}
    right |= {"scale": problem.scale, "window": case.window, "softcap": case.softcap}
    right["sinks"] = problem.sinks.double() if case.sinks else None
    faults = {
        name: {name: None} for name in ("window", "softcap", "sinks") if right[name] is not None
    }
    faults["scale"] = {"scale": problem.scale * 1.15}
    faults["last key"] = {"k": k[:-1], "v": v[:-1], "window": case.window and case.window - 1}
    if case.window:
        faults |= {f"window {by:+}": {"window": case.window + by} for by in (-1, 1)}
    if case.fp8:
        faults |= {"k_descale": {"k": stored[0]}, "v_descale": {"v": stored[1]}}
    if case.fp8_queries:
        faults["q_descale"] = {"q": q}
    if first:
        faults["chunk"] = {"k": whole[0], "v": whole[1]}
    if len(k) == 1:  # it has all the weight, whatever its score, unless a sink takes some
        faults = {name: faults[name] for name in faults.keys() & {"sinks", "chunk"}}
    return right, faults


@pytest.mark.slow
def test_attention_inputs_show_each_dropped_feature_and_a_lost_key(rig):
    """In the crossings with the fewest heads, which have the fewest rows to show it in."""
    context, hidden = context_of(rig, ATTENTION.name), []
    for number, row in enumerate(rows_of(ATTENTION)):
        case = composed(ATTENTION, row).settled(context)
        longest = max(case.requests, key=lambda request: request[1])
        if case.heads[0] > 8 or longest[1] == 1:  # one key has all the weight, whatever its score
            continue
        problem, shown = Problem(case, number, context), {}
        for request in case.requests.index(longest), 0:  # sinks are drawn for the first
            right, faults = attention_faults(problem, request)
            want, bound = attention(**right)
            for name, fault in faults.items():
                shown[name] = shown.get(name) or bool(
                    ((attention(**right | fault)[0] - want).abs() > 2 * bound).any()
                )
        hidden += [f"{number}: {name}" for name in shown if not shown[name]]
    assert not ", ".join(hidden)


def test_selections_leave_something_out():
    for row in rows_of(LAYER):
        case = composed(LAYER, row)
        entries = max(end for _, end in case.requests) // case.layers[0][1]
        assert entries > (case.pool * case.candidate_block if case.has_candidates else case.k)


def test_last_score_of_a_top_k_row_is_its_best():
    for row in (row for row in rows_of(TOPK) if row["rows"] == "1"):
        _, (scores,) = draw_rows(composed(TOPK, row), 0, None)
        assert scores[-1] > scores[:-1].max() or scores[-1] == torch.inf
