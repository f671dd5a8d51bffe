"""Makes an operation's record from its axes, which also give its drawn cases."""

from functools import partial

from infercts.harness.cases.stage import Stage
from infercts.protocol import Condition
from suite.common.axes import Crossing, values
from suite.common.drawing import draw_serving
from suite.common.operation import LARGE_POOL, SMALL_POOL, Operation, Scenario, one_step
from suite.common.workloads import Work, Workload
from suite.tokenwise.case import SERVING, cost
from suite.tokenwise.step import TokenStep

_DRAWN_TOKENS = values("tokens", *range(1, 20), 31, 32, 33, 64, 65)
_MODEL_STEPS = {"decode": 3, "prefill": 300}


class BareStage(Stage):
    """For timed inputs, which are too large for guards and for an image on the host."""

    def __init__(self, like):
        super().__init__(like.conditions, like.device, seed=0)
        self._tensors = {}

    def place(self, name, values, layout, writable=False):
        self._tensors[name] = self.unguarded(values.shape, values.dtype).copy_(values)
        return self._tensors[name]

    def read(self, name):
        return self._tensors[name].cpu()


def _draw(scenario, typical, axes, choose, context):
    case = typical
    for axis in axes.values():
        options = (change(case) for change in axis.values())
        cheap = [x for x in options if not x.settled(context).is_large]
        case = choose([x for x in cheap if scenario.fits(x, context)] or [case])
    return case.but(fused=choose([False, True]), **draw_serving(choose, context.scope))


def record(
    name,
    problem,
    *,
    typical,
    axes,
    main,
    rows,
    drawn,
    compiled,
    timed,
    shapes_of,
    step=TokenStep,
    timed_step=None,
    serving=SERVING,
    model_steps=_MODEL_STEPS,
    **fields,
):
    """`drawn` has further sizes for drawn cases, as axes. `timed` maps a name to a case, the bytes
    that each token moves, and its `must_reach`.
    """
    scenario = Scenario(name=name, problem=problem, steps=one_step(step))
    drawn_axes = axes | {"tokens": _DRAWN_TOKENS} | drawn
    first, *_ = compiled.values()

    def bare_step(stage, case, context):
        return (timed_step or step)(BareStage(stage), problem(case, 0, context), context)

    def of_model(model):
        for label, case in shapes_of(model):
            for kind, tokens in model_steps.items():
                yield f"{name}-{label}-{kind}", case.but(tokens=min(tokens, model.max_len))

    return Operation(
        **vars(scenario),
        typical=typical,
        axes=axes | serving,
        crossing=Crossing(rows=rows, main=main, cost=fields.pop("cost", cost)),
        draw=partial(_draw, scenario, typical, drawn_axes),
        compile_shapes={label: x.but(tokens=3).under(*SMALL_POOL) for label, x in compiled.items()}
        | {"over 2 GiB": first.but(tokens=9).under(*LARGE_POOL, Condition.STRIDED_IO)},
        workloads={
            label: Workload(case, Work(case.tokens * moved), bare_step, reach)
            for label, (case, moved, reach) in timed.items()
        },
        of_model=of_model,
        **fields,
    )
