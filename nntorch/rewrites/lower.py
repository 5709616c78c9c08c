"""Replace each op that has a lowering by the calls that it names."""

from collections.abc import Sequence

from nntorch.ops.table import LOWERINGS, Builder
from nntorch.program import Call, Program


def lower(program: Program) -> Program:
    return program.with_calls(lower_calls(program.calls))


def lower_calls(calls: Sequence[Call]) -> list[Call]:
    build = Builder()
    for call in calls:
        build.origin = call.origin
        lowering = LOWERINGS.get(call.kernel.name)
        real = not any(ref.dtype.is_complex or ref.neg for ref in call.inputs + call.results)
        if not (lowering and real) or lowering(build, *call.outs, **call.args) is False:
            build.calls.append(call)
    return build.calls
