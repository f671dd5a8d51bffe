"""Stores keys in a cache's format, and puts them into pages on the device."""

import math
from dataclasses import replace

import torch

from infercts.protocol import Condition
from reference import latent_cache
from reference.latent import Allowed
from suite.common.paging import pool_layout

_GROUPS = {"v32": (4, 128), "v4": (7, 64)}
_SCALE_STEPS = 5  # a group's scale is up to 2^4 times the least that would hold it


class Store:
    """How a case keeps its keys. A stored key is a row of bytes, whatever the format."""

    def __init__(self, case, draws, context, format="plain"):
        self._case, self._draws, self.format = case, draws, format
        plain = getattr(torch, f"float8_{context.target.fp8}") if case.fp8 else torch.bfloat16
        self._dtype, self.descale = plain if format == "plain" else torch.uint8, None
        self._roundings, self._spread = context.scope.roundings, 1.0

    @property
    def allowed(self):
        descale = None if self.descale is None else float(self.descale)
        return Allowed(self._roundings, descale, self._spread)

    def stored(self, keys):
        """The bytes [count, bytes a key], and the keys that they hold exactly."""
        if self.format != "plain":
            records = self._packed(keys)
            return records[:, 0], latent_cache.decode(records, self.format)[:, 0]
        if not self._case.fp8:
            rounded = keys.to(self._dtype)
            return rounded.view(torch.uint8), rounded.double()
        most = torch.finfo(self._dtype).max
        if self.descale is None:
            descale = float(keys.abs().max()) / most
            if (
                self._draws.python.random() < 0.5
            ):  # then dequantising is exact, and the bound tighter
                descale = 2.0 ** math.ceil(math.log2(descale))
            self.descale = torch.tensor(descale, dtype=torch.float32)
        codes = (keys / self.descale).clamp(-most, most).to(self._dtype)
        return codes.view(torch.uint8), codes.double() * self.descale.double()

    def _packed(self, keys):
        """Pages of one key. Scales differ from group to group and from key to key."""
        groups, width = _GROUPS[self.format]
        grouped = keys[:, None, : groups * width].unflatten(-1, (groups, width))
        least = (grouped.abs().amax(-1) / 448).clamp(min=2.0**-100).log2().ceil()
        steps = 1 if self._case.pattern == "codes" else _SCALE_STEPS
        exponents = least + self._draws.bytes(0, steps, *least.shape)
        if getattr(self._case, "any_scales", False):
            exponents += self._draws.uniform(0, 1, *least.shape)
        scales = exponents.exp2().float().double()
        self._spread = max(self._spread, float((scales.amax(0) / scales.amin(0)).max()))
        size = latent_cache.KEY_BYTES[self.format]
        records = torch.full((len(keys), 1, size), 0xFF, dtype=torch.uint8)
        fields = latent_cache.fields(records, self.format)
        codes = (grouped / scales[..., None]).flatten(2).to(torch.float8_e4m3fn)
        fields.codes.copy_(codes.view(torch.uint8))
        fields.scales.copy_(latent_cache.scale_bytes(scales, self.format))
        fields.rotary.copy_(keys[:, None, -64:].bfloat16().contiguous().view(torch.uint8))
        return records

    def place(self, stage, name, pages, page_size, slots, records):
        """A cache with the records in these slots, and blank elsewhere; and its first page."""
        width = records.shape[1] // self._dtype.itemsize
        pool = stage.blank((pages, page_size, width), self._dtype)
        place = slots // page_size, slots % page_size
        if self.format == "plain":
            pool.view(torch.uint8)[place] = records
        else:
            both = (latent_cache.fields(x, self.format) for x in (pool, records[:, None]))
            for field, own in zip(*both, strict=True):
                field[place] = own[:, 0]
        case, is_packed = self._case, self.format != "plain"
        far = case.far == name
        layout = pool_layout(
            stage, pool[0], far, case.first_page, padded=True, dense_rows=is_packed
        )
        if Condition.ODD_STRIDES in stage and not is_packed:
            layout = stage.odd_form(layout, pool)
        elif name != "cache":  # no stride in common with the first source
            layout = replace(layout, gap_scale=2)
        return stage.place(name, pool, layout), layout.first_row
