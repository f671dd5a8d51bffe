"""A case's numbers and its right answer, which no serving condition changes."""

import math
from functools import cached_property
from itertools import cycle, islice

import torch

from reference import latent
from reference.formats import FORMATS
from suite.common.batch_axes import REPEAT_PERIOD
from suite.common.batching import locate_row
from suite.common.drawing import Draws
from suite.latent.keys import Store
from suite.latent.patterns import draw_keys, draw_queries, edges_of

_ORACLE_ROWS = 1024  # (token, head) pairs at a time
_EDGES = 23  # that a row's heads take turns at


class Problem:
    """Has `q` [T, H, Dk] in bf16, `sinks`, `scale`, `store`, and the oracle's `answer`."""

    def __init__(self, case, seed, context, format):
        self.case, self.seed, self._draws = case, seed, Draws(seed)
        self.store, self._scope = Store(case, self._draws, context, format), context.scope
        # Never 1 / sqrt(Dk), which a kernel could assume: models scale by another width.
        self.scale = case.scale or self._draws.python.choice([0.8, 1.7]) / math.sqrt(case.head_size)

    def _queries(self, keys, edges, lures, seen):
        edges = torch.tensor([[*islice(cycle(row or [-1]), _EDGES)] for row in edges])
        q = draw_queries(self.case, self._draws, keys, edges, torch.tensor(lures), seen, self.scale)
        if "fp8-queries" in self._scope.roundings:  # which then changes nothing
            q = FORMATS["e4m3fn"].nearest(q.clamp(-448, 448))
        return q.bfloat16()

    def _draw_sinks(self, q, keys, softcap=None):
        """Most take a fair part of this row's weight. Some take none of it, and some all."""
        if not self.case.sinks:
            return None
        score = self.scale * q.double() @ keys.T
        score = softcap * (score / softcap).tanh() if softcap else score
        sinks = score.logsumexp(-1).nan_to_num(neginf=0) + self._draws.normal(len(q))
        sinks[2::11] -= 40
        sinks[5::11] += 100
        sinks[7::11] = -torch.inf  # as in the heads with which engines pad
        return sinks.float()

    def _oracle_options(self):
        sinks = None if self.sinks is None else self.sinks.double()
        return {"sinks": sinks, "allowed": self.store.allowed}


class DenseProblem(Problem):
    """Requests of one size have the same numbers if they lie a whole period apart, to save time."""

    def __init__(self, case, seed, context):
        super().__init__(case, seed, context, "plain")
        kinds = [(*request, n % REPEAT_PERIOD) for n, request in enumerate(case.requests)]
        distinct = list(dict.fromkeys(kinds))
        self._sources = [distinct.index(kind) for kind in kinds]
        drawn = [self.store.stored(draw_keys(case, self._draws, end)) for _, end, _ in distinct]
        self._keys = [keys for _, keys in drawn]
        self._q = [self._aimed(x[0], keys) for x, keys in zip(distinct, self._keys, strict=True)]
        self.records = [drawn[n][0] for n in self._sources]
        self.q = torch.cat([self._q[n] for n in self._sources])
        q, keys = max(zip(self._q, self._keys, strict=True), key=lambda pair: len(pair[1]))
        self.sinks = self._draw_sinks(q[-1], keys[-(case.window or len(keys)) :], case.softcap)

    def _aimed(self, new, keys):
        window, edges, lures = self.case.window or len(keys), [], []
        for end in range(len(keys) - new + 1, len(keys) + 1):
            first = max(end - window, 0)
            edges.append(edges_of(self._draws, first, end, self.case.page_size))
            ahead = end if end < len(keys) else -1
            lures.append([ahead, first - 1 if first else ahead])
        return self._queries(keys, edges, lures, min(window, len(keys)))

    @cached_property
    def answer(self):
        case, options = self.case, self._oracle_options()

        def chunks(q, keys):
            seen = len(keys) - len(q)
            for rows in q.double().split(max(1, _ORACLE_ROWS // case.heads)):
                seen += len(rows)
                yield latent.dense(
                    rows, keys[:seen], self.scale, case.window, case.softcap, **options
                )

        distinct = [list(chunks(*pair)) for pair in zip(self._q, self._keys, strict=True)]
        return latent.joined([chunk for n in self._sources for chunk in distinct[n]])

    def locate(self, row):
        return locate_row(self.case.requests, row)


class SparseProblem(Problem):
    """Each source has its `records`, and `lists` [rows, k] of their numbers, or -1."""

    def __init__(self, case, seed, context):
        super().__init__(case, seed, context, case.format)
        counts = [max(lengths) * 5 // 4 + 8 for lengths, _, _ in case.sources]
        records, keys = self.store.stored(draw_keys(case, self._draws, sum(counts)))
        self.records, self.lists = records.split(counts), []
        seen, edges, lures = ([[] for _ in case.lengths] for _ in range(3))
        for first, count, (lengths, k, page) in zip(
            (0, counts[0]), counts, case.sources, strict=False
        ):
            self.lists.append(torch.stack([self._list(count, length, k) for length in lengths]))
            for row, (listed, length) in enumerate(zip(self.lists[-1], lengths, strict=True)):
                numbers = [-1 if x < 0 else first + x for x in listed.tolist()]
                places = edges_of(self._draws, 0, length, page) if length else []
                own = [numbers[place] for place in places if numbers[place] >= 0]
                edges[row] = _alternating(own, edges[row])
                seen[row] += [number for number in numbers[:length] if number >= 0]
                lures[row].append(numbers[length] if length < k else -1)
        self._seen = [keys[numbers] for numbers in seen]
        self._q = self._queries(keys, edges, lures, max(map(len, seen)))
        longest = max(range(len(seen)), key=lambda row: len(seen[row]))
        self.sinks = self._draw_sinks(self._q[longest], self._seen[longest])
        self.turns = torch.arange(case.rows) % len(case.lengths)
        self.q = self._q[self.turns]

    def _list(self, count, length, k):
        """No visible key comes twice. Past the length are other keys, as from an earlier step."""
        case, draws = self.case, self._draws
        numbers = draws.permutation(count)
        if case.order == "rising":
            numbers[:length] = numbers[:length].sort().values
        elif case.order == "window":
            numbers = (torch.arange(count) + draws.python.randrange(count)) % count
        listed = numbers[torch.arange(k) % count]
        if case.beyond == "negative":
            listed[length:] = -1
        if case.holes == "scattered":
            listed[:length][draws.permutation(length)[: length // 3]] = -1
        elif case.holes == "leading":  # whole tiles and splits are then empty
            listed[: length - length // 4] = -1
        elif case.holes == "trailing":
            listed[length // 3 : length] = -1
        return listed

    @cached_property
    def answer(self):
        distinct = latent.sparse(self._q.double(), self._seen, self.scale, **self._oracle_options())
        return latent.Answer(*(part[self.turns] for part in distinct))

    def locate(self, row):
        lengths = (str(lengths[row % len(lengths)]) for lengths, _, _ in self.case.sources)
        return f"a row that lists {' and '.join(lengths)} slots"


def _alternating(some, others):
    pairs = zip(some, others, strict=False)
    return [x for pair in pairs for x in pair] + some[len(others) :] + others[len(some) :]
