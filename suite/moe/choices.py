"""Which experts this card holds, which of them get rows, and what each token chooses."""

import torch

from suite.common.batching import int32


class Choices:
    """`ids` are what the backend gets. `among_live` are places in `live`, or -1 for no expert here.

    `live` and the map follow from `draws.python` alone, since they belong to the layer.
    """

    def __init__(self, case, draws):
        rng, count = draws.python, case.live_experts
        ends = [case.experts - 1, 0][:count]  # the first and the last are where offsets go wrong
        live = sorted({*ends, *rng.sample(range(1, case.experts - 1), max(count - 2, 0))})
        self.live = torch.tensor(live)

        total, self.expert_map = case.experts * (case.cards if case.expert_map else 1), None
        here = torch.arange(case.experts)  # each local expert's id
        if case.expert_map == "range":
            here += case.experts * rng.randrange(case.cards > 1, case.cards)
        elif case.expert_map == "scattered":
            here = torch.tensor(rng.sample(range(total), case.experts))
        if case.expert_map:
            self.expert_map = torch.full((total,), -1, dtype=torch.int32)
            self.expert_map[here] = int32(range(case.experts)) + case.first_expert

        # Each id's place among the live experts; -1 if it is elsewhere, and -2 if it is idle.
        places = torch.full((total,), -1).index_fill(0, here, -2)
        places[here[self.live]] = torch.arange(len(live))
        ids = here[_counted(case, draws)] if case.counts else _drawn(case, draws, places)
        self.among_live = places[ids]
        self.ids = ids.int() + (0 if case.expert_map else case.first_expert)
        if case.dropped:
            dropped = draws.uniform(0, 1, *ids.shape) < 0.25
            dropped[:1], dropped[2:3] = False, True  # one row keeps all, and one has none
            self.ids[dropped], self.among_live[dropped] = -1, -1


def _counted(case, draws):
    in_order = torch.arange(case.experts).repeat_interleave(torch.tensor(case.counts))
    return in_order[draws.permutation(len(in_order)), None]


def _drawn(case, draws, places):
    (open_ids,) = (places == -1 if case.load == "elsewhere" else places >= -1).nonzero().T
    if len(open_ids) < case.chosen:
        raise ValueError(f"a token cannot choose {case.chosen} of {len(open_ids)} experts")
    rank = draws.uniform(0, 1, 1 if case.load == "same" else case.tokens, len(open_ids))
    if case.load == "skewed":
        rank **= 1 + 4 * draws.permutation(len(open_ids))
    own = places[open_ids]
    rank[:1] += 2 * (own == own.max())  # so that even one token reaches the last expert
    rank[1:2] += 2 * (own == 0)
    best = rank.topk(case.chosen).indices.expand(case.tokens, -1)
    order = draws.uniform(0, 1, case.tokens, case.chosen).argsort(1)
    return open_ids[best.gather(1, order)]
