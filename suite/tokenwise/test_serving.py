"""What every operation of the family meets: counts of tokens, layouts, and drawn cases."""

from dataclasses import replace

import pytest

from infercts import protocol
from infercts.protocol import Condition
from suite.common.operation import check, context_of
from suite.common.properties import check_drawn, matches_the_oracle, property_test
from suite.naming import named
from suite.tokenwise.operations import OPERATIONS

pytestmark = pytest.mark.tokenwise

BY_NAME = {operation.name: operation for operation in OPERATIONS}
each_operation = named("operation", BY_NAME)
# Of each operation: the fields that make a row short, and its tensors that have rows.
NARROW = {
    "kv_store": {"heads": 1, "head_size": 64},
    "latent_store": {},
    "rope": {"heads": (1, 1), "head_size": 64},
    "add_rms_norm": {"width": 64},
    "gated_norm": {"heads": 1, "width": 64},
    "gated_activation": {"width": 32},
    "gated_add": {"width": 32},
    "top_k_top_p": {"width": 16},
}
TENSORS = {
    "kv_store": ("k", "v"),
    "latent_store": ("x",),
    "rope": ("q", "k", "cos_sin"),
    "add_rms_norm": ("x", "residual", "out"),
    "gated_norm": ("x", "gate", "out"),
    "gated_activation": ("x", "out"),
    "gated_add": ("x", "gate", "addend", "out"),
    "top_k_top_p": ("logits",),
}
UNPADDED = (Condition.PADDING,)
each_tensor = pytest.mark.parametrize(
    ("name", "tensor"), [(name, x) for name, tensors in TENSORS.items() for x in tensors]
)


@each_operation
def test_no_real_tokens(rig, operation):
    check(rig, operation, operation.typical.but(tokens=0))
    check(rig, operation, operation.typical.but(tokens=0, off=UNPADDED))


@each_operation
def test_each_count_of_tokens(rig, operation):
    """Kernels choose their tiles by it. These counts lie at and just past each usual step."""
    narrow = operation.typical.but(off=(*UNPADDED, Condition.HUGE_OFFSETS, Condition.GRAPH))
    for tokens in 2, 16, 17, 32, 64, 65, 128, 129, 256, 512, 513, 1024, 2048, 4097:
        case = narrow.but(tokens=tokens, **NARROW[operation.name])
        check(rig, operation, case, large=tokens > 65, smaller=case.but(tokens=3))


@each_operation
def test_more_tokens_than_a_grid_has_rows(rig, operation):
    tokens = 8200 if operation.name == "latent_store" else 66_000
    case = operation.typical.but(tokens=tokens, off=(Condition.HUGE_OFFSETS,))
    check(rig, operation, case.but(**NARROW[operation.name]))


@each_tensor
def test_real_rows_at_huge_offsets(rig, name, tensor):
    check(rig, BY_NAME[name], BY_NAME[name].typical.but(far=tensor, off=UNPADDED))


@each_tensor
def test_one_contiguous_tensor(rig, name, tensor):
    """A kernel may take its path for contiguous input after looking at only one."""
    case = BY_NAME[name].typical.but(contiguous=tensor, off=(Condition.HUGE_OFFSETS,))
    check(rig, BY_NAME[name], case)


@pytest.mark.parametrize("condition", ["odd-strides", "unmapped-edges"])
@each_operation
def test_each_feature_under(rig, operation, condition):
    """Features bring tensors and paths of their own. Those outside the scope have other cases."""
    contract, context = protocol.OPERATIONS[operation.name], context_of(rig, operation.name)
    fields = {"tokens": 3, "also": (Condition(condition),), "off": (*UNPADDED, Condition.GRAPH)}
    features = contract.features + contract.opt_in
    if operation.fits(ragged := operation.ragged(operation.typical), context):
        operation = replace(operation, typical=ragged)
    cases = [operation.with_feature(feature).but(**fields) for feature in features]
    for case in [x for x in cases if operation.fits(x, context)] or cases[:1]:
        check(rig, operation, case)


@pytest.mark.drawn
@pytest.mark.parametrize("draw", range(4))
@each_operation
def test_seeded(rig, operation, draw):
    check_drawn(rig, operation)


test_any_step_matches_the_oracle = property_test(
    {name: matches_the_oracle(operation) for name, operation in BY_NAME.items()}
)
