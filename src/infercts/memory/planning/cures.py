"""The cheapest changes to a launch's flags that make it fit."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from infercts.errors import InputError
from infercts.memory.context import has_flash_kernel
from infercts.memory.estimate import Detail, Estimate, Files
from infercts.memory.flags import read_flags, split_flags
from infercts.memory.launch import Launch
from infercts.memory.units import bytes_of

Price = Callable[[Sequence[str], Detail], Estimate]
_SMALLEST_CONTEXT = 2048


class Change(Struct, frozen=True):
    cost: str
    adds: tuple[str, ...] = ()
    removes: tuple[str, ...] = ()  # settings, beside those that `adds` sets anew

    def applied(self, words: Sequence[str]) -> list[str]:
        replaced = {*self.removes, *(flag.setting for flag in split_flags(self.adds))}
        kept = [
            flag
            for flag in split_flags(words)
            # Of the overrides, only an earlier --n-cpu-moe gives way.
            if flag.setting not in replaced
            or (flag.setting == "overrides" and "moe" not in flag.name)
        ]
        return [word for flag in kept for word in flag.words] + list(self.adds)


class Cure(Struct, frozen=True):
    changes: list[Change]
    words: list[str]
    estimate: Estimate


def cures(
    files: Files, words: Sequence[str], price: Price, fits: Callable[[Estimate], bool]
) -> Iterator[Cure]:
    """Cheapest first. Each lever is tried alone, and then on top of the mild ones before it."""

    def cured(changes: list[Change]) -> Cure | None:
        changed = list(words)
        for change in changes:
            changed = change.applied(changed)
        try:
            if fits(price(changed, "without compute")) and fits(
                price(changed, "one block of each kind")
            ):
                found = price(changed, "exact")
                return Cure(changes, changed, found) if fits(found) else None
        except InputError:  # llama-server would refuse this mix
            pass
        return None

    def first(steps: list[Change], beside: list[Change]) -> Cure | None:
        return next(filter(None, (cured([*beside, step]) for step in steps)), None)

    mild: list[Change] = []
    for steps, mild_step in _levers(files, read_flags(words)[0]):
        cure = first(steps, [])
        if not cure and mild and (cure := first(steps, mild)):
            for change in reversed(mild):
                cure = cured([other for other in cure.changes if other is not change]) or cure
        if cure:
            yield cure
        elif mild_step:
            mild.append(mild_step)


def _levers(files: Files, launch: Launch) -> Iterator[tuple[list[Change], Change | None]]:
    """Each one's steps from the least, and the step if any that is mild enough to combine."""
    shape = files.model.shape
    switches = [
        (launch.full_window, Change("less reuse of cached prompts", removes=("full_window",))),
        (
            launch.flash_attention == "off" and has_flash_kernel(shape),
            Change("nothing", ("-fa", "on")),
        ),
        (launch.slots > 1, Change("one request at a time", ("-np", "1"))),
    ]
    yield from (([change], change) for applies, change in switches if applies)

    sizes = [
        size for size in (2048, 1024, 512, 256, 128) if size < min(launch.microbatch, launch.batch)
    ]
    smaller = {size: Change("slower prompts", ("-ub", str(size))) for size in sizes}
    yield list(smaller.values()), smaller.get(512)
    finer = _cache_as("q8_0", "a slightly less exact cache", launch)
    yield finer, next(iter(finer), None)
    if files.projector and launch.projector_on_device:
        change = Change("images are encoded on the CPU", ("--no-mmproj-offload",))
        yield [change], change
    if files.draft or launch.mtp:
        change = Change("slower generation", removes=("speculation", "draft_file"))
        yield [change], change
    if files.model.has_experts:
        cost = "slower generation, and more RAM"
        counts = range(1, shape.blocks + 1)
        yield [Change(cost, ("--n-cpu-moe", str(count))) for count in counts], None
    context = launch.context or shape.trained_context
    step = max(_SMALLEST_CONTEXT, 2 ** (context.bit_length() - 6))
    contexts = sorted(
        {*range(step, context, step), *(2**n for n in range(11, step.bit_length()))}, reverse=True
    )
    yield (
        [Change("a shorter context", ("-c", str(size))) for size in contexts if size < context],
        None,
    )
    yield _cache_as("q4_0", "a noticeably less exact cache", launch), None
    layers = range(min(launch.offload.layers - 1, shape.blocks), -1, -1)
    yield [Change("much slower, and more RAM", ("-ngl", str(count))) for count in layers], None


def _cache_as(kind: str, cost: str, launch: Launch) -> list[Change]:
    is_smaller = max(bytes_of(now, 32) for now in (launch.cache_k, launch.cache_v)) > bytes_of(
        kind, 32
    )
    return [Change(cost, ("-ctk", kind, "-ctv", kind))] if is_smaller else []
