"""The inputs that a backend says an operation takes, and those that a case needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

DType = Literal["float16", "bfloat16", "float32"]
_Positive = Annotated[int, Meta(ge=1)]


class Limit(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The values that a named size may have."""

    least: _Positive | None = None
    most: _Positive | None = None
    multiple_of: _Positive | None = None
    one_of: Annotated[tuple[int, ...], Meta(min_length=1)] | None = None
    when: str | None = None  # the feature or format with which it applies; None for always

    def allows(self, size: int, features: Collection[str] = ()) -> bool:
        if self.when and self.when not in features:
            return True
        in_range = (self.least or 0) <= size <= (self.most or size)
        return in_range and size % (self.multiple_of or 1) == 0 and size in (self.one_of or [size])

    def __str__(self) -> str:
        parts = [
            self.least and f"at least {self.least}",
            self.most and f"at most {self.most}",
            self.multiple_of and f"a multiple of {self.multiple_of}",
            self.one_of and f"one of {', '.join(map(str, self.one_of))}",
        ]
        said = " and ".join(part for part in parts if isinstance(part, str))
        return f"{said} with {self.when}" if self.when else said


@dataclass(frozen=True)
class Needs:
    """What one case asks of an operation. None where the operation has no such thing."""

    features: Collection[str] = ()  # and the serving conditions that the case is about
    dtype: str | None = None
    head_size: int | tuple[int, int] | None = None
    page_size: int | None = None
    formats: Collection[str] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)


class Scope(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The inputs that one operation takes. None means any."""

    dtypes: tuple[DType, ...] | None = None
    head_sizes: tuple[int | tuple[int, int], ...] | None = None  # a pair is (K, V)
    page_sizes: tuple[int, ...] | None = None
    formats: tuple[str, ...] | None = None
    sizes: dict[str, Limit] = {}
    without: tuple[str, ...] = ()  # features and serving conditions; "a+b" is only the two together
    # These two leave nothing out.
    opt_in: tuple[str, ...] = ()  # features that are tested only on request
    roundings: tuple[str, ...] = ()  # that its kernels make, beyond those that all may make

    def narrows(self) -> bool:
        """Whether it leaves out anything that a conformant backend must take."""
        return structs.replace(self, opt_in=(), roundings=()) != Scope()

    def leaves_out(self, needs: Needs) -> list[str]:
        """Each of the needs that lies outside this scope, in words."""
        used = {*needs.features, *needs.formats}
        missing = [feature for feature in needs.features if feature in self.without]
        missing += [both for both in self.without if "+" in both and used >= {*both.split("+")}]
        for name, value, allowed in (
            ("dtype", needs.dtype, self.dtypes),
            ("head size", needs.head_size, self.head_sizes),
            ("page size", needs.page_size, self.page_sizes),
            *(("format", value, self.formats) for value in needs.formats),
        ):
            if value is not None and allowed is not None and value not in allowed:
                missing.append(f"{name} {value}")
        for name, limit in self.sizes.items():
            if not limit.allows(needs.sizes[name], used):
                missing.append(f"{name} {needs.sizes[name]}")
        return missing

    def describe(self) -> str:
        """One line, which is empty if it declares nothing."""
        fields = structs.asdict(self)
        limits = [f"{name} {limit}" for name, limit in fields.pop("sizes").items()]
        listed = [f"{name} {', '.join(map(str, them))}" for name, them in fields.items() if them]
        return "; ".join(limits + listed)
