"""What `--fit` changes in a launch, so that it leaves its target free on each device."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, groupby

from msgspec import Struct
from msgspec.structs import replace

from infercts.memory.context import CELL_STEP
from infercts.memory.estimate import Detail, Estimate, Files, estimate, settled
from infercts.memory.launch import ALL_LAYERS, EXPERTS, Fit, Launch, Offload, Override

# What must leave a block that is only partly on a device, from the most to the least.
_OVERFLOWS = (r"\.ffn_(gate|up|gate_up|down)", r"\.ffn_(gate|gate_up|down)", r"\.ffn_down")
_STEPS_IN_A_BLOCK = len(_OVERFLOWS) + 1


class Fitted(Struct, frozen=True):
    launch: Launch
    estimate: Estimate
    flags: list[str]  # what it changes
    gave_up: str | None = None  # why it loads the model though a target is not met


class _Share(Struct, frozen=True):
    """One device's layers, in their order."""

    whole: int = 0
    overflow: str | None = None  # of one more block, whose other tensors go to the next device
    lean: int = 0  # blocks whose experts stay on the host

    @property
    def layers(self) -> int:
        return self.whole + bool(self.overflow) + self.lean


def fit(files: Files, launch: Launch, aim: Fit, free: Sequence[float]) -> Fitted:
    """`free` is what the server finds free on each device, or the host's RAM if there is none."""
    return _Fitter(files, launch, aim, free).fitted()


class _Fitter:
    def __init__(self, files: Files, launch: Launch, aim: Fit, free: Sequence[float]) -> None:
        self._files, self._aim, self._may_shrink = files, aim, not launch.context
        self._launch = settled(files, launch)
        self._targets = [size - target for size, target in zip(free, aim.targets, strict=False)]
        self._compute = Counter[str]()  # as last priced, for guessing
        self._price = cache(self._price_anew)
        shape = files.model.shape
        self._blocks = shape.blocks if self._launch.mtp else shape.trunk

    def _price_anew(self, launch: Launch, detail: Detail) -> Estimate:
        return estimate(self._files, launch, detail)

    def _use(self, launch: Launch) -> list[int]:
        """The server counts buffers alone, and no runtime."""
        price = self._price(launch, "exact")
        for device in launch.devices:
            own = (a for a in price.allocations if (a.kind, a.buffer) == ("compute", device))
            self._compute[device] = sum(allocation.size for allocation in own)
        return [price.buffers_on(device) for device in launch.devices] or [price.host_price]

    def _meets_targets(self, launch: Launch) -> bool:
        return all(use <= most for use, most in zip(self._use(launch), self._targets, strict=True))

    def fitted(self) -> Fitted:
        launch = start = self._launch
        if self._meets_targets(launch):
            return Fitted(launch, self._price(launch, "exact"), [])
        context, is_enough = self._shorter_context()
        self._launch = launch = replace(launch, context=context)
        flags, gave_up = ["-c", str(context)] * (context != start.context), None
        if not is_enough or len(launch.devices) > 1:
            if not launch.devices:
                gave_up = "there is no GPU to move weights from"
            elif self._aim.pinned_by:
                gave_up = f"it moves no weights where {self._aim.pinned_by} is given"
            else:
                launch = self._launch_of(self._shares())
                flags += _placement_flags(launch)
        gave_up = None if self._meets_targets(launch) else gave_up or "it has nothing left to move"
        return Fitted(launch, self._price(launch, "exact"), flags, gave_up)

    def _shorter_context(self) -> tuple[int, bool]:
        """Interpolated between the least and the start, and whether that is enough."""
        launch, model = self._launch, self._files.model
        most, least = launch.context, (self._aim.least_context or launch.context) * launch.streams
        at_most, target = sum(self._use(launch)), sum(self._targets)
        if not self._may_shrink or most <= least or at_most <= target:
            return most, False
        if (count := len(launch.devices)) > 1:  # whole layers, or tensors, leave some room unused
            weights = sum(
                a.size
                for a in self._price(launch, "exact").allocations
                if a.kind == "model" and a.buffer in launch.devices
            )
            a_layer = weights // max(min(launch.offload.layers, self._blocks), 1)
            target -= (count + 1) * a_layer // (6 if model.has_experts else 2)
        shortest = replace(launch, context=least)
        if self._least_use(shortest) >= target or (at_least := sum(self._use(shortest))) >= target:
            return least, False
        context = least + int((most - least) * (target - at_least) // (at_most - at_least))
        return max(context - context % (CELL_STEP * launch.streams), least), True

    def _least_use(self, launch: Launch) -> int:
        return sum(map(self._price(launch, "without compute").buffers_on, launch.devices))

    def _shares(self) -> list[_Share]:
        """Fills the devices from the last, without experts. Those then return from the first."""
        has_experts, count = self._files.model.has_experts, len(self._launch.devices)
        shares = [_Share()] * count
        for device in reversed(range(count)):

            def filled(layers: int, device: int = device) -> list[_Share]:
                # The server exempts one layer for the output's sake, but it is the first one.
                whole = min(layers, device == count - 1) if has_experts else layers
                share = _Share(whole, lean=layers - whole)
                return [*shares[:device], share, *shares[device + 1 :]]

            shares[:] = self._fullest(device, filled, self._blocks + 1 - _layers(shares))
        if not has_experts or _layers(shares) <= self._blocks:
            return shares
        shares[-1] = _Share(lean=shares[-1].layers)
        for device in range(count):
            # The output layer is the last device's last, and has no experts to restore.
            lean = _layers(shares[device:]) - 1

            def restored(steps: int, device: int = device) -> list[_Share]:
                blocks, part = divmod(steps, _STEPS_IN_A_BLOCK)
                return _with_experts(shares, device, blocks, _OVERFLOWS[part - 1] if part else None)

            shares[:] = self._fullest(device, restored, lean * _STEPS_IN_A_BLOCK)
            if shares[device].lean:
                break
        return shares

    def _fullest(
        self, device: int, shares_at: Callable[[int], list[_Share]], most: int
    ) -> list[_Share]:
        """The last step that meets the device's target. Guesses spare most of the graphs."""
        name, target = self._launch.devices[device], self._targets[device]

        def seems_over(step: int) -> bool:
            price = self._price(self._launch_of(shares_at(step)), "without compute")
            return price.buffers_on(name) + self._compute[name] > target

        met = 0  # and every step above `most` is known not to meet it
        while met < most and (
            (step := bisect_left(range(most + 1), True, met + 1, key=seems_over) - 1) > met
            or not met
        ):
            step = max(step, 1)
            if self._use(self._launch_of(shares_at(step)))[device] <= target:
                met = step
            else:
                most = step - 1
        return shares_at(met)

    def _launch_of(self, shares: list[_Share]) -> Launch:
        devices, layers = self._launch.devices, [share.layers for share in shares]
        first, overrides = self._blocks + 1 - sum(layers), []
        for device, (share, end) in enumerate(zip(shares, accumulate(layers), strict=True)):
            lean = range(first + end - share.lean, min(first + end, self._blocks))
            if share.overflow:
                to = (*devices, "CPU")[device + 1]
                overrides.append(Override(share.overflow, to, range(lean.start - 1, lean.start)))
            if lean:
                overrides.append(Override(EXPERTS, blocks=lean))
        if any(layers):  # an MTP head that is not loaded still counts as a layer
            last = max(device for device, count in enumerate(layers) if count)
            layers[last] += self._files.model.shape.blocks - self._blocks
        split = tuple(map(float, layers)) if len(layers) > 1 and any(layers) else ()
        return replace(self._launch, offload=Offload(sum(layers), tuple(overrides)), split=split)


def _layers(shares: Sequence[_Share]) -> int:
    return sum(share.layers for share in shares)


def _with_experts(
    shares: list[_Share], device: int, blocks: int, overflow: str | None
) -> list[_Share]:
    """The first blocks that have no experts yet move to `device`, and get them back."""
    changed, wanted = list(shares), blocks + bool(overflow)
    for index in range(device, len(shares)):
        taken = min(wanted, shares[index].lean)
        changed[index], wanted = _Share(lean=shares[index].lean - taken), wanted - taken
    changed[device] = _Share(blocks, overflow, changed[device].lean)
    return changed


def _placement_flags(launch: Launch) -> list[str]:
    flags = ["-ngl", str(min(launch.offload.layers, ALL_LAYERS))]
    if launch.split:
        flags += ["-ts", ",".join(f"{share:g}" for share in launch.split)]
    rules = []
    for (pattern, device), alike in groupby(
        launch.offload.overrides, lambda o: (o.pattern, o.device)
    ):
        blocks = "|".join(str(block) for rule in alike for block in rule.blocks or ())
        rules.append(rf"blk\.({blocks}){pattern}={device}")
    return flags + ["-ot", ",".join(rules)] * bool(rules)
