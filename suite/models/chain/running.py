"""Runs a model's chain as a case."""

from infercts.protocol import OPERATIONS, Condition
from infercts.results.records import Outcome
from suite.models.chain.layers import chain_of
from suite.models.chain.step import ChainStep

_CONDITIONS = frozenset(
    {
        Condition.POISON,
        Condition.GUARDS,
        Condition.CONST_INPUTS,
        Condition.DIRTY_SCRATCH,
        Condition.REUSE,
        Condition.GRAPH,
    }
)
_MOST_INTERPRETED_WEIGHTS = 2**23


def check_chain(rig, model):
    if not rig.target.fp8 and (model.fp8_cache or model.indexer or _has_fp8_weights(model)):
        rig.skip(Outcome.NOT_APPLICABLE, "the target has no fp8 type")
    chain, conditions = chain_of(rig, model), _CONDITIONS
    calls = [link for link in chain.links if link.operation]
    for link in calls:
        operation = link.operation
        rig.require(operation, link.needs)
        for feature in {*link.needs.features} & {*OPERATIONS[operation].opt_in}:
            if feature not in rig.scope(operation).opt_in:
                reason = f"the backend's {operation} does not opt in to {feature}"
                rig.skip(Outcome.NOT_APPLICABLE, reason)
        conditions = rig.applicable(operation, conditions)

    def blame(operation):
        rig.operation = operation

    # A trial is about one operation, and would credit it with the kernels of all the others.
    first, known = calls[0].operation, set(rig.setup.triton_operations)
    try:
        rig.trial(
            first,
            f"{model.name}: one decode step of requests of {chain.lengths} tokens",
            lambda stage: [ChainStep(stage, chain, blame)],
            conditions,
            large=chain.weight_count > _MOST_INTERPRETED_WEIGHTS,
        )
    finally:
        rig.setup.triton_operations.intersection_update(known)
        rig.kernels.clear()


def _has_fp8_weights(model):
    formats = [part.formats for part in (*model.linears, *model.experts)]
    return any((it.weights or "").startswith("fp8") for it in formats)
