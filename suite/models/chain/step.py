"""A chain as it is built, and as it is launched and checked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch

from infercts import Planning
from infercts.harness.cases.checks import Mismatch, saying
from infercts.harness.cases.memory import nan_byte
from infercts.harness.cases.steps import Step, tensors_in
from infercts.protocol import Condition, Needs
from suite.common.drawing import Draws
from suite.common.operation import context_of
from suite.models.chain.values import Derived, Value, Weights, resolved


@dataclass
class Link:
    """A call of the backend; or, with no operation, what an engine does between two calls."""

    label: str
    operation: str | None
    arguments: tuple
    call: Callable | None = None  # in place of the operation's usual call; it gets the plan too
    needs: Needs | None = None
    judge: Callable | None = None  # of the arguments, and then of `known`
    known: tuple = ()
    planner: tuple = ()  # a hook, and its arguments before the Planning
    keywords: dict = field(default_factory=dict)
    out: object = None  # where to put what a backend returns, if it must allocate its output


class Chain:
    """Collects tensors and links. Each request has one new token, at the end of its length."""

    def __init__(self, rig, model, lengths):
        self._rig, self.model, self.draws = rig, model, Draws(rig.seed)
        self.lengths, self.tokens = lengths, len(lengths)
        # Latent attention is defined for no other type.
        self.dtype_name = "bfloat16" if model.latent or model.indexer else model.dtype
        self.dtype, self.device = getattr(torch, self.dtype_name), rig.device
        self.fp8 = getattr(torch, f"float8_{rig.target.fp8}", None)
        self.links, self.layer, self.weight_count = [], "", 0
        self.contents, self.writable, self.captured = {}, set(), {}
        last = torch.tensor(lengths) - 1
        self.positions = self.given("positions", last, captured=0 * last)

    def context(self, operation):
        return context_of(self._rig, operation)

    def roundings(self, operation):
        return self._rig.scope(operation).roundings

    def normal(self, *shape, dtype=None):
        return self.draws.normal(*shape).to(dtype or self.dtype)

    def given(self, role, contents, *, captured=None, writable=False):
        """A graph is captured while it holds `captured`, which is by default the same."""
        name = f"{role} {len(self.contents)}"
        self.contents[name] = contents
        if writable:
            self.writable.add(name)
        else:
            self.captured[name] = contents if captured is None else captured
        return Value(name, contents)

    def scalar(self, role, number):
        return self.given(role, torch.tensor([number], dtype=torch.float32))[0]

    def output(self, role, *shape, dtype=None):
        """NaN or -1, so that a call that reads it too early goes wrong."""
        dtype = dtype or self.dtype
        as_bytes = *shape[:-1], shape[-1] * dtype.itemsize
        blank = torch.full(as_bytes, nan_byte(dtype), dtype=torch.uint8)
        return self.given(role, blank.view(dtype), writable=True)

    def rows(self, role, *shape, dtype=None):
        return self.output(role, self.tokens, *shape, dtype=dtype)

    def needs(self, uses, sizes, **others):
        features = [feature for feature, is_used in uses.items() if is_used]
        sizes = {"tokens": self.tokens, "requests": self.tokens} | sizes
        return Needs(features, sizes=sizes, **{"dtype": self.dtype_name} | others)

    def call(self, role, operation, needs, *arguments, **fields):
        views = []
        resolved(arguments, views.append)
        if any(isinstance(it, Value) and not it.before.is_contiguous() for it in views):
            needs.features.append(Condition.STRIDED_IO.value)
        label = f"{role} in the layer {self.layer}"
        self.links.append(Link(label, operation, arguments, needs=needs, **fields))

    def glue(self, work, *arguments):
        self.links.append(Link(f"a copy in the layer {self.layer}", None, arguments, work))

    def copy(self, source, target):
        self.glue(torch.Tensor.copy_, target, source)
        return target

    def fitted(self, x, width):
        """Where the suite lacks a kernel, its input's columns stand in for its output's."""
        if x.width == width:
            return x
        columns, out = self.given("columns", torch.arange(width) % x.width), self.rows("fit", width)
        self.glue(lambda rows, at, to: to.copy_(rows.index_select(1, at)), x, columns, out)
        return out


class ChainStep(Step):
    def __init__(self, stage, chain, blame):
        """`blame` is told the operation that went wrong."""
        self._stage, self._chain, self._blame = stage, chain, blame
        self.other_contents = chain.captured
        placed = {
            name: stage.input(name, contents, writable=name in chain.writable)
            for name, contents in chain.contents.items()
        }

        @cache
        def on_device(it):
            return it.place(stage) if isinstance(it, Weights) else it.view(placed[it.name])

        self._calls = [
            resolved((link.arguments, link.keywords, link.planner, link.out), on_device)
            for link in chain.links
        ]

    def plan(self):
        workspace, plans = self._stage.workspace(), []
        for link, (_, _, planner, _) in zip(self._chain.links, self._calls, strict=True):
            context = self._chain.context(link.operation)
            planning = Planning(context.target, workspace)
            plans.append(context.hook(*planner, planning) if planner else None)
        return plans

    def launch(self, plans):
        for link, resolved_call, plan in zip(self._chain.links, self._calls, plans, strict=True):
            arguments, keywords, planner, out = resolved_call
            if link.operation is None:
                link.call(*arguments)
                continue
            self._blame(link.operation)
            if link.call:
                returned = link.call(*arguments, plan)
            else:
                function = getattr(self._chain.context(link.operation).backend, link.operation)
                returned = function(*arguments, *[plan] * bool(planner), **keywords)
            for target, own in zip(tensors_in(out), tensors_in(returned), strict=False):
                target.copy_(own)

    def check(self, _):
        read = cache(self._stage.read)

        @cache
        def on_host(it):
            if isinstance(it, Derived):
                return it.compute(*resolved(it.arguments, on_host))
            return it.on_host if isinstance(it, Weights) else it.view(read(it.name))

        used = [0.0]
        for link in filter(lambda link: link.judge, self._chain.links):
            where = f"That was {link.operation}, as {link.label}. All calls before it were right."
            try:
                with saying(where):
                    used.append(link.judge(*resolved((*link.arguments, *link.known), on_host)) or 0)
            except Mismatch:
                self._blame(link.operation)
                raise
        return max(used)
