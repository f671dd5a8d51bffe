"""A right backend in plain torch, with seams at which the self-tests seed faults."""

import torch


class Right:
    def page_numbers(self, table_row, keys, page_size):
        return table_row[: -(-keys // page_size)].long()

    def gather(self, cache, pages, first, end):
        return cache[pages].flatten(0, 1)[first:end].float()

    def scores(self, q, k, scoring):
        return torch.einsum("thgd,nhd->thgn", q, k) * scoring.scale

    def cap(self, score, softcap):
        return softcap * torch.tanh(score / softcap)

    def visible(self, key, position, window):
        return (key <= position) & (key > position - window)

    def weigh(self, weight, v):
        return torch.einsum("thgn,nhd->thgd", weight, v)

    def store(self, out, values):
        out.copy_(values)

    def paged_attention(self, q, k_cache, v_cache, out, batch, scoring, step):
        starts, lengths = batch.query_start_loc.tolist(), batch.seq_lens.tolist()
        for start, end, keys, row in zip(
            starts, starts[1:], lengths, batch.block_table, strict=False
        ):
            if start == end:
                continue
            window, cached = scoring.window or keys, keys - (end - start)
            first = max(0, cached - window + 1)
            pages = self.page_numbers(row, keys, k_cache.shape[1])
            k, v = (self.gather(cache, pages, first, keys) for cache in (k_cache, v_cache))
            if scoring.k_descale is not None:  # rounded, as the contract allows
                k = (k * scoring.k_descale).to(q.dtype).float()
                v = (v * scoring.v_descale).to(q.dtype).float()
            score = self.scores(q[start:end].float().unflatten(1, (k.shape[1], -1)), k, scoring)
            if scoring.softcap:
                score = self.cap(score, scoring.softcap)
            key = torch.arange(first, first + len(k), device=q.device)
            position = torch.arange(cached, keys, device=q.device).view(-1, 1, 1, 1)
            score = score.masked_fill(~self.visible(key, position, window), -torch.inf)
            log_total = score.logsumexp(-1, keepdim=True)
            if scoring.sinks is not None:
                log_total = log_total.logaddexp(scoring.sinks.reshape(k.shape[1], -1, 1))
            weight = (score - log_total).exp().to(q.dtype).float()  # rounded once normalised
            self.store(out[start:end], self.weigh(weight, v).flatten(1, 2))

    def sconv_seq_metadata(self, starts, num_reqs, actual, seq_idx, query_start, padded):
        if not actual <= padded <= min(len(seq_idx), len(query_start)):
            raise ValueError("bad padded count")
        lengths = starts[: num_reqs + 1].diff()
        request = torch.arange(num_reqs, device=starts.device).repeat_interleave(lengths)
        seq_idx[:actual], query_start[:actual] = request, starts[request]
        self.pad(seq_idx[actual:padded], query_start[actual:padded])

    def pad(self, seq_idx, query_start):
        seq_idx.zero_()
        query_start.zero_()

    def stored_rows(self, slots):
        return slots >= 0

    def has_history(self, position):
        return position >= 0

    def finish(self, total, x, stream):
        total = torch.nn.functional.silu(total) if stream.activation else total
        return total + x if stream.residual else total

    def sconv(self, x, weight, state, out, batch, stream):
        size, taps = state.shape[2], weight.shape[1]
        own = state[..., stream.offset : stream.offset + stream.width]
        stored = self.stored_rows(batch.slot_mapping)
        slots = batch.slot_mapping[stored]
        own[slots // size, :, slots % size] = x[stored].unflatten(1, (state.shape[1], -1))
        at = batch.positions[:, None] + torch.arange(1 - taps, 1, device=x.device)
        pages = batch.block_table[batch.seq_idx.long()[:, None], at.clamp(min=0) // size].long()
        history = own[pages, :, at % size].flatten(2).float()
        counts = self.has_history(at) & (batch.slot_mapping >= 0)[:, None]
        total = (history.where(counts[..., None], 0) * weight.T.float()).sum(1)
        out.copy_(self.finish(total, x.float(), stream))
