"""The records of the per-token steps."""

from suite.tokenwise.gates import ACTIVATION, ADD
from suite.tokenwise.norms import GATED_NORM, NORM
from suite.tokenwise.rope import ROPE
from suite.tokenwise.sampling import FILTER
from suite.tokenwise.stores import KV_STORE, LATENT_STORE

OPERATIONS = [KV_STORE, LATENT_STORE, ROPE, NORM, GATED_NORM, ACTIVATION, ADD, FILTER]
