"""Recurrent layers and their cells. Weights have torch's shapes and gate orders."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nntorch.layers.activation import ACTIVATIONS, ActivationName
from nntorch.layers.base import Example, Weighted, register_layer, require_rank
from nntorch.layers.part import WHOLE, Division, Part
from nntorch.layers.properties import Count, Index, Rate
from nntorch.layers.weight import Weight

State = tuple[Tensor, ...]
REVERSE = "reverse_"


@dataclass(frozen=True, kw_only=True)
class _Recurrence(Weighted):
    """One step of a recurrence, and its weights. A part of the units reads all of h, but only its own c."""

    unit: Count
    hidden_state_activation: ActivationName = "tanh"
    integrate_bias: bool = False

    #: For each of torch's gates, its place among nntrainer's.
    gates: ClassVar[tuple[int, ...]] = (0,)
    state_size: ClassVar[int] = 1

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        rows = len(self.gates) * self.unit
        weights = {
            "weight_ih": self.weight(rows, inputs[0].shape[-1], transposed=True, blocks=self.gates),
            "weight_hh": self.weight(rows, self.unit, transposed=True, blocks=self.gates),
        }
        for name in ("bias_h",) if self.integrate_bias else ("bias_ih", "bias_hh"):
            weights |= self.bias(rows, name, blocks=self.gates)
        return weights

    def project(self, x: Tensor, weights: dict[str, Tensor]) -> Tensor:
        return F.linear(x, weights["weight_ih"], weights.get("bias_h", weights.get("bias_ih")))

    def advance(self, projected: Tensor, state: State, weight: Tensor, bias: Tensor | None, part: Part) -> State:
        return (ACTIVATIONS[self.hidden_state_activation](projected + F.linear(state[0], weight, bias)),)

    def step(self, projected: Tensor, state: State, weights: dict[str, Tensor], training: bool, part: Part) -> State:
        hidden, *rest = self.advance(projected, state, weights["weight_hh"], weights.get("bias_hh"), part)
        return (part.dropout(hidden, getattr(self, "dropout_rate", 0.0), training), *rest)

    def zero_state(self, x: Tensor, part: Part) -> State:
        zeros = x.new_zeros(*x.shape[:-1], self.unit)
        return zeros, *[part.features_of(zeros)] * (self.state_size - 1)


@dataclass(frozen=True, kw_only=True)
class _Gated(_Recurrence):
    recurrent_activation: ActivationName = "sigmoid"

    @property
    def activations(self) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        return ACTIVATIONS[self.recurrent_activation], ACTIVATIONS[self.hidden_state_activation]


@dataclass(frozen=True, kw_only=True)
class _LstmStep(_Gated):
    gates = (0, 1, 2, 3)
    state_size = 2

    def advance(self, projected: Tensor, state: State, weight: Tensor, bias: Tensor | None, part: Part) -> State:
        gate, squash = self.activations
        i, f, g, o = (projected + F.linear(state[0], weight, bias)).chunk(4, -1)
        cell = gate(f) * state[1] + gate(i) * squash(g)
        return gate(o) * squash(cell), cell


@dataclass(frozen=True, kw_only=True)
class _GruStep(_Gated):
    reset_after: bool = True

    gates = (1, 0, 2)

    def advance(self, projected: Tensor, state: State, weight: Tensor, bias: Tensor | None, part: Part) -> State:
        gate, squash = self.activations
        (hidden,), sizes = state, [2 * len(weight) // 3, len(weight) // 3]
        x_gates, x_new = projected.split(sizes, -1)
        if self.reset_after:
            h_gates, h_new = F.linear(hidden, weight, bias).split(sizes, -1)
            r, z = map(gate, (x_gates + h_gates).chunk(2, -1))
            new = squash(x_new + r * h_new)
        else:
            w_gates, w_new = weight.split(sizes)
            b_gates, b_new = (None, None) if bias is None else bias.split(sizes)
            r, z = map(gate, (x_gates + F.linear(hidden, w_gates, b_gates)).chunk(2, -1))
            new = squash(x_new + F.linear(r * hidden, w_new, b_new))
        return (new + z * (part.features_of(hidden) - new),)


@dataclass(frozen=True, kw_only=True)
class _Sequence(_Recurrence):
    return_sequences: bool = False
    dropout_rate: Rate = 0.0

    @property
    def directions(self) -> tuple[str, ...]:
        """The prefix of each direction's weights."""
        return ("",)

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        one = super().weights(*inputs)
        return {prefix + name: weight for prefix in self.directions for name, weight in one.items()}

    def _steps(self, x: Tensor) -> Tensor:
        steps = x.squeeze(1) if x.ndim == 4 else x
        require_rank(steps, "time", "features")
        return steps

    def run(self, x: Tensor, weights: dict[str, Tensor], training: bool, part: Part) -> Tensor:
        """(batch, time, features) to every hidden state, or to the final ones."""
        results = []
        for prefix in self.directions:
            own = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
            order = -1 if prefix else 1
            state, hidden = self.zero_state(x[:, 0], part), []
            for projected in self.project(x, own).unbind(1)[::order]:
                state = self.step(projected, state, own, training, part)
                hidden.append(state[0])
            results.append(torch.stack(hidden[::order], 1) if self.return_sequences else state[0])
        return torch.cat(results, -1) if len(results) > 1 else results[0]

    def _shaped_like(self, x: Tensor, y: Tensor) -> Tensor:
        return y.view(y.shape[0], 1, -1, y.shape[-1]) if x.ndim == 4 else y

    def forward(self, x: Tensor, *, training: bool, part: Part = WHOLE, **weights: Tensor) -> Tensor:
        return self._shaped_like(x, self.run(self._steps(x), weights, training, part))

    def infer(self, *inputs: Tensor, **keywords: Any) -> Tensor:
        # Running the loop would make building as slow as the sequence is long.
        kept = self._steps(inputs[0]).shape[: 2 if self.return_sequences else 1]
        return self._shaped_like(inputs[0], inputs[0].new_empty(*kept, self.unit * len(self.directions)))

    def along(self, axis: int, *inputs: Tensor) -> Literal["causal", "mixed"]:
        return "causal" if self.return_sequences and len(self.directions) == 1 else "mixed"


@register_layer("rnn")
class Rnn(_Sequence):
    """h = activation(x @ weight_ih.T + h @ weight_hh.T + biases) over (batch, time, features), from a zero state.

    It returns the last h, or every h with `return_sequences`. Dropout applies to h at each step.
    """

    examples = (Example((3, 2), unit=4), Example((3, 2), unit=4, return_sequences=True, dropout_rate=0.3))


@register_layer("gru")
class Gru(_Sequence, _GruStep):
    """As `rnn`, with torch's GRU step. Without `reset_after`, the reset gate multiplies h before the product."""

    examples = (Example((3, 2), unit=4, return_sequences=True), Example((3, 2), unit=4, reset_after=False))


@register_layer("lstm")
class Lstm(_Sequence, _LstmStep):
    """As `rnn`, with torch's LSTM step. With `bidirectional`, both directions' results are joined on the last axis."""

    bidirectional: bool = False
    #: Accepted for nntrainer's files. The input's shape gives the length.
    max_timestep: Count | None = None

    examples = (
        Example((3, 2), unit=4, return_sequences=True),
        Example((3, 2), unit=4, bidirectional=True, integrate_bias=True),
        Example((3, 2), unit=4, bidirectional=True, return_sequences=True, hidden_state_activation="softplus"),
    )

    @property
    def directions(self) -> tuple[str, ...]:
        return ("", REVERSE) if self.bidirectional else ("",)

    def run(self, x: Tensor, weights: dict[str, Tensor], training: bool, part: Part) -> Tensor:
        stock = (self.recurrent_activation, self.hidden_state_activation) == ("sigmoid", "tanh")
        if not stock or (training and self.dropout_rate):
            return super().run(x, weights, training, part)
        flat = []
        for name, weight in weights.items():
            flat += [weight, torch.zeros_like(weight)] if name.endswith("bias_h") else [weight]
        zeros = x.new_zeros(len(self.directions), x.shape[0], self.unit)
        biased, keeps_workspace = not self.disable_bias, torch.is_grad_enabled()
        every, last, _ = torch.lstm(x, (zeros, zeros), flat, biased, 1, 0.0, keeps_workspace, self.bidirectional, True)
        return every if self.return_sequences else last.transpose(0, 1).flatten(1)


@dataclass(frozen=True, kw_only=True)
class _Cell(_Recurrence):
    arity = (1, 2)
    states = 1
    examples = (Example((3,), (4,), unit=4), Example((3,), unit=4, integrate_bias=True))

    def forward(self, x: Tensor, *state: Tensor, training: bool, part: Part = WHOLE, **weights: Tensor) -> State:
        needed = (*x.shape[1:-1], self.unit)
        if state and not part.axis and [each.shape[1:] for each in state] != [needed] * self.states:
            raise ValueError(f"after x it needs nothing, or {self.states} state(s) of {needed} for each sample")
        return self.step(self.project(x, weights), state or self.zero_state(x, part), weights, training, part)

    def divisions(self, *inputs: Tensor) -> Iterator[Division]:
        activations = (self.hidden_state_activation, getattr(self, "recurrent_activation", None))
        # A reset gate that comes before the product is needed whole, halfway through the step.
        if "softmax" not in activations and getattr(self, "reset_after", True) and self.divides_batch(*inputs):
            yield Division(-1, (None, None, -1)[: len(inputs)], dict.fromkeys(self.weights(*inputs), 0))


@register_layer("rnncell")
class RnnCell(_Cell):
    """One step of `rnn`: inputs x and h, output h. Without h the state is zero."""

    dropout_rate: Rate = 0.0


@register_layer("grucell")
class GruCell(_Cell, _GruStep):
    """One step of `gru`: inputs x and h, output h. Without h the state is zero."""

    dropout_rate: Rate = 0.0


@dataclass(frozen=True, kw_only=True)
class _LstmCell(_Cell, _LstmStep):
    arity = (1, 3)
    states = 2
    examples = (Example((3,), (4,), (4,), unit=4), Example((3,), unit=4, disable_bias=True))


@register_layer("lstmcell")
class LstmCell(_LstmCell):
    """One step of `lstm`: inputs x, h and c, outputs h and c. Without h and c the state is zero."""

    dropout_rate: Rate = 0.0


@register_layer("zoneout_lstmcell")
class ZoneoutLstmCell(_LstmCell):
    """An `lstmcell` in which each value of h and c keeps its old value with the given probability.

    Inference takes the expected value. With `test`, the masks (1 takes the new value) are two further weights
    [max_timestep * batch, unit], of which the block `timestep` is used.
    """

    hidden_state_zoneout_rate: Rate = 0.0
    cell_state_zoneout_rate: Rate = 0.0
    max_timestep: Count = 1
    timestep: Index = 0
    test: bool = False

    masks: ClassVar[tuple[str, str]] = ("hidden_state_zoneout_mask", "cell_state_zoneout_mask")
    examples = (
        Example((3,), (4,), (4,), unit=4, hidden_state_zoneout_rate=0.3, cell_state_zoneout_rate=0.5),
        Example((3,), unit=4, test=True, max_timestep=2, timestep=1),
    )

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        mask = Weight((self.max_timestep * inputs[0].shape[0], self.unit), "ones", "frozen")
        return super().weights(*inputs) | dict.fromkeys(self.masks if self.test else (), mask)

    def divides_batch(self, *inputs: Tensor) -> bool:
        return not self.test

    def step(self, projected: Tensor, state: State, weights: dict[str, Tensor], training: bool, part: Part) -> State:
        rates = (self.hidden_state_zoneout_rate, self.cell_state_zoneout_rate)
        stepped, kept = super().step(projected, state, weights, training, part), []
        for old, new, rate, name in zip(
            (part.features_of(state[0]), state[1]), stepped, rates, self.masks, strict=True
        ):
            if self.test:
                kept.append(old.lerp(new, weights[name].chunk(self.max_timestep)[self.timestep].view(new.shape)))
            elif training and rate:
                kept.append(old.lerp(new, part.draw(new, partial(Tensor.bernoulli_, p=1 - rate))))
            else:
                kept.append(old.lerp(new, 1 - rate))
        return tuple(kept)
