"""The cheapest changes to a launch's flags that make it fit."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Struct

from infercts.errors import InputError
from infercts.memory.context import has_flash_kernel
from infercts.memory.estimate import Detail, Estimate, Files
from infercts.memory.flags import read_flags, split_flags
from infercts.memory.launch import Launch, backend_of
from infercts.memory.units import MIB, bytes_of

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
            or (flag.setting == "overrides" and not ("moe" in flag.name and "moe" in self.adds[0]))
        ]
        return [word for flag in kept for word in flag.words] + list(self.adds)


# Its steps from the least, and the step if any that is mild enough to combine.
Lever = tuple[list[Change], Change | None]


class Cure(Struct, frozen=True):
    changes: list[Change]
    words: list[str]
    estimate: Estimate


def cures(
    files: Files,
    words: Sequence[str],
    price: Price,
    fits: Callable[[Estimate], bool],
    special: Iterable[Lever] = (),
    launch: Launch | None = None,
) -> Iterator[Cure]:
    """Cheapest first. Each lever is tried alone, and then on top of the mild ones before it.

    The `special` levers suit only some failures, and come before the others. `launch` is
    that of `words`, on the devices that it ran on.
    """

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
    for steps, mild_step in (*special, *_levers(files, launch or read_flags(words)[0])):
        cure = first(steps, [])
        if not cure and mild and (cure := first(steps, mild)):
            for change in reversed(mild):
                cure = cured([other for other in cure.changes if other is not change]) or cure
        if cure:
            yield cure
        elif mild_step:
            mild.append(mild_step)


def host_levers(launch: Launch, whole: Estimate) -> Iterator[Lever]:
    growth = whole.growth
    cache = [
        Change("fewer earlier chats stay cached", ("--cache-ram", str(size)))
        for size in (4096, 2048, 1024, 512, 0)
        if size * MIB < growth.prompt_cache
    ]
    checkpoints = [
        Change("more of an edited prompt is processed again", ("--ctx-checkpoints", str(count)))
        for count in (16, 8, 4, 2, 1)
        if growth.checkpoint and count < growth.per_slot
    ]
    pairs = zip(cache, checkpoints, strict=False)
    both = [Change(f"{one.cost}; {other.cost}", one.adds + other.adds) for one, other in pairs]
    if launch.mapped is False:
        mapped = Change("weights are read as they are needed", ("--load-mode", "mmap"))
        yield [mapped], mapped
    levers = [steps for steps in (both, cache, checkpoints) if steps]
    yield from ((steps, steps[-1] if steps is levers[0] else None) for steps in levers)
    if not launch.cache_on_device:
        yield [Change("more memory on the card", removes=("cache_on_device",))], None


def rebalanced(files: Files, launch: Launch, full: str) -> Lever:
    """Moves layers from the card that is full to the others, in turn."""
    placed = files.model.place(launch, launch.offload).layer_devices
    counts = [placed.count(index) for index in range(len(launch.devices))]
    source = launch.devices.index(full)
    others = [index for index in range(len(counts)) if index != source]
    steps = []
    for moved in range(counts[source] - 1):
        counts[source] -= 1
        counts[others[moved % len(others)]] += 1
        steps.append(Change("nothing", ("-ts", ",".join(map(str, counts)))))
    return steps, None


def tensors_to_host(files: Files, limit: float) -> Change | None:
    names = {w.name for w in files.model.header.weights if w.size >= limit}
    patterns = sorted({re.sub(r"\d+", r"\\d+", re.escape(name)) for name in names})
    rule = f"^({'|'.join(patterns)})=CPU"
    return Change("slower, and more RAM", ("-ot", rule)) if names else None


def _levers(files: Files, launch: Launch) -> Iterator[Lever]:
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
        change = Change(
            "slower generation", removes=("speculation", "draft_file", "draft_repository")
        )
        yield [change], change
    # Metal maps the whole span of the file between its tensors, the host's included.
    is_metal = any(backend_of(device) in ("MTL", "Metal") for device in launch.devices)
    unmapped = ("--load-mode", "none") * is_metal
    if files.model.has_experts:
        cost = "slower generation, and more RAM"
        counts = range(1, shape.blocks + 1)
        yield [Change(cost, ("--n-cpu-moe", str(count), *unmapped)) for count in counts], None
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
    cost = "much slower, and more RAM"
    yield [Change(cost, ("-ngl", str(count), *unmapped)) for count in layers], None


def _cache_as(kind: str, cost: str, launch: Launch) -> list[Change]:
    is_smaller = max(bytes_of(now, 32) for now in (launch.cache_k, launch.cache_v)) > bytes_of(
        kind, 32
    )
    return [Change(cost, ("-ctk", kind, "-ctv", kind))] if is_smaller else []
