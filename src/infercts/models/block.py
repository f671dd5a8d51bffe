"""One block of a model as it is read: its fields, and the parts that all kinds of layer share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from infercts.models import needs
from infercts.models.architectures import Architecture
from infercts.models.fields import Fields
from infercts.models.quantization import Quantization
from infercts.models.shapes import Formats, Linear, Norm
from infercts.protocol.matmul import FORMATS


@dataclass(frozen=True)
class Block:
    fields: Fields
    architecture: Architecture
    quantization: Quantization
    tp: int
    max_len: int
    fp8_cache: bool
    untested: list[str]  # of the whole model, which reading a block adds to
    number: int = 0
    prefix: str = ""  # of its modules' names, such as `layers.3.`

    @property
    def hidden(self) -> int:
        return self.fields.required("hidden_size", "n_embd", "d_model")

    def share(self, count: int, what: str) -> int:
        if count % self.tp:
            raise ValueError(f"--tp {self.tp} cannot share out {count} {what}")
        return count // self.tp

    def formats(self, module: str, k: int = 0, only_if_named: bool = False) -> Formats:
        scheme = self.quantization.of(self.prefix + module, only_if_named=only_if_named)
        if isinstance(scheme, Formats) and k % columns_in_a_block(scheme):
            scheme = f"{scheme.weights} where rows of {k} do not fill their last block"
        if isinstance(scheme, Formats):
            return scheme
        self.untested.append(needs.weights_in(scheme))
        return Formats()

    def linear(
        self, role: str, k: int, modules: Mapping[str, int], bias: bool = False
    ) -> Iterator[Linear]:
        """`modules` has the rows of each. Engines fuse them, unless their formats differ."""
        rows: dict[Formats, int] = {}
        for module, n in modules.items():
            formats = self.formats(module, k)
            rows[formats] = rows.get(formats, 0) + n
        for formats, n in rows.items():
            yield Linear(name=role, n=n, k=k, formats=formats, bias=bias)

    def norm(self, role: str, size: int, heads: int = 1, residual: bool = False) -> Iterator[Norm]:
        """Nothing where the file does not say that its norms are RMS norms."""
        if not self.fields.factor("rms_norm_eps"):
            self.untested.append(needs.missing("norms", "rms_norm_eps"))
            return
        eps = self.fields.factor("rms_norm_eps", "layer_norm_epsilon", "norm_eps")
        offset = float(self.fields.flag("use_gemma_norm"))
        yield Norm(
            name=role, size=size, heads=heads, eps=eps, weight_offset=offset, residual=residual
        )


def columns_in_a_block(formats: Formats) -> int:
    return (FORMATS[formats.weights].columns if formats.weights else None) or 1
