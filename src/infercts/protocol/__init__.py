"""What a backend implements: the families of operations, their records, and its scope.

Nothing here imports torch. Records may gain fields, so build them by keyword.
"""

from infercts.protocol import attention, delta, indexer, latent, matmul, moe, sconv, tokenwise
from infercts.protocol.attention import AttentionBatch, Scoring
from infercts.protocol.conditions import Condition
from infercts.protocol.contract import Contract, Family, Unsupported
from infercts.protocol.delta import Gates, SlotBatch
from infercts.protocol.indexer import IndexerBatch, IndexerQueries, PageLayout, Selection
from infercts.protocol.latent import Keys
from infercts.protocol.matmul import Quantized
from infercts.protocol.moe import Experts, Glu, Routing
from infercts.protocol.planning import Allocator, Planning
from infercts.protocol.sconv import SconvBatch, SconvStream
from infercts.protocol.scope import Limit, Needs, Scope
from infercts.protocol.tokenwise import Activation, Gating, Norm, Rotation

# By subject, which is also the family's marker and its folder in the suite.
FAMILIES: dict[str, Family] = {
    "attention": attention.FAMILY,
    "sconv": sconv.FAMILY,
    "indexer": indexer.FAMILY,
    "tokenwise": tokenwise.FAMILY,
    "delta": delta.FAMILY,
    "matmul": matmul.FAMILY,
    "moe": moe.FAMILY,
    "latent": latent.FAMILY,
}
OPERATIONS: dict[str, Contract] = {
    name: contract for family in FAMILIES.values() for name, contract in family.operations.items()
}
SUBJECT_OF = {name: subject for subject, family in FAMILIES.items() for name in family.operations}

__all__ = [
    "FAMILIES",
    "OPERATIONS",
    "SUBJECT_OF",
    "Activation",
    "Allocator",
    "AttentionBatch",
    "Condition",
    "Contract",
    "Experts",
    "Family",
    "Gates",
    "Gating",
    "Glu",
    "IndexerBatch",
    "IndexerQueries",
    "Keys",
    "Limit",
    "Needs",
    "Norm",
    "PageLayout",
    "Planning",
    "Quantized",
    "Rotation",
    "Routing",
    "SconvBatch",
    "SconvStream",
    "Scope",
    "Scoring",
    "Selection",
    "SlotBatch",
    "Unsupported",
]
