"""Go back to before a forward, in order to run it again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nntorch.trace.tracing import Trace


class Rewind:
    """What a run of `trace` changes, as it is now: random generators, buffers and inputs that are written in place."""

    def __init__(self, trace: Trace, inputs: Sequence[Tensor]) -> None:
        self._states = [(generator, generator.get_state()) for generator in map(_generator, trace.generators)]
        pairs = (*trace.touched, *zip(inputs, trace.inputs, strict=True)) if trace.mutated else ()
        self._values = [(t.data, t.detach().clone()) for t, ref in pairs if ref.storage in trace.mutated]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)
        with torch.inference_mode():
            for tensor, value in self._values:
                tensor.copy_(value)


def _generator(source: torch.Generator | torch.device) -> torch.Generator:
    if isinstance(source, torch.Generator):
        return source
    if source.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(source).default_generators[source.index or 0]
