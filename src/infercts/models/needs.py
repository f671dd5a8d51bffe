"""What models need and the suite does not test, in one wording for every file format."""

from infercts.models.shapes import Indexer

ALWAYS = "its matrix multiplications, norms, position embeddings and sampling"
EXPERTS = "expert routing and grouped GEMM"
RECURRENT = "its recurrent or linear-attention layers, with their own convolution"
LATENT = "attention over the latent (MLA) cache; the expanded heads are tested"
SPARSE = "attention over the entries that its indexer selects"
CHUNKED = "chunked attention; a window of that size is tested"
BIAS = "the position bias in its attention"
ENCODERS = "its image or audio encoder"
COLLECTIVES = "collectives between cards"
NOT_CAUSAL = "it is no causal decoder, so it has no paged cache to test"

_RATIOS, _HEAD_SIZES = (1, 2), (64, 128)


def indexer_of(
    heads: int, head_size: int, k: int, ratios: list[int], candidates: tuple[int, int] | None = None
) -> tuple[Indexer | None, list[str]]:
    """As much of it as the MXFP4 indexer's contract covers, and what is left."""
    if head_size not in _HEAD_SIZES:
        return None, [SPARSE, f"its indexer, whose heads have {head_size} elements"]
    used = sorted(set(ratios) - {0}) or [1]
    left = [SPARSE, "an indexer cache in any other format than MXFP4"]
    left += [f"compression by {ratio}" for ratio in used if ratio not in _RATIOS]
    covered = tuple(ratio for ratio in used if ratio in _RATIOS) or (1,)
    indexer = Indexer(heads=heads, head_size=head_size, k=k, ratios=covered, candidates=candidates)
    return indexer, left
