"""Attention and positional encoding, over (batch, time, features) or nntrainer's 1:time:features.

A layer with `incremental` can run a few positions at a time. That method gets `positions`, the int64 numbers of
the rows that it is given, and by keyword the tensors that `caches` declared, which it fills in place.
"""

import dataclasses
import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nntorch.layers.base import Example, Layer, Outputs, Weighted, register_layer, require_rank
from nntorch.layers.part import WHOLE, Part
from nntorch.layers.properties import Count, NonNegative, Rate
from nntorch.layers.weight import Initializer, Weight


def _sequences(*inputs: Tensor) -> list[Tensor]:
    """Without nntrainer's channel axis."""
    sequences = [x.squeeze(1) if x.ndim == 4 else x for x in inputs]
    for sequence in sequences:
        require_rank(sequence, "time", "features")
    return sequences


def _visible(positions: Tensor, length: int) -> Tensor:
    """For each of `positions`, which of `length` rows are not in its future."""
    return torch.arange(length, device=positions.device) <= positions.unsqueeze(1)


def _require_same_length(key: Tensor, value: Tensor) -> None:
    if key.shape[-2] != value.shape[-2]:
        raise ValueError("key and value must be equally long")


@register_layer("attention")
class Attention(Layer):
    """softmax(query @ key.T) @ value. The inputs are query, value and optionally key, which defaults to the value.

    `scaled_dot_product` divides the scores by the square root of the key's width.
    """

    scaled_dot_product: bool = False
    causal_mask: bool = False

    arity = (2, 3)
    examples = (Example((3, 4), (5, 4)), Example((3, 4), (3, 2), (3, 4), scaled_dot_product=True, causal_mask=True))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **masking: Any) -> Tensor:
        _require_same_length(key, value)
        if query.ndim < 3 or query.shape[-1] != key.shape[-1]:
            raise ValueError("query and key must be (batch, time, features) with the same features")
        return F.scaled_dot_product_attention(
            query, key, value, scale=None if self.scaled_dot_product else 1, **masking
        )

    def forward(self, query: Tensor, value: Tensor, key: Tensor | None = None) -> Tensor:
        return self._attend(query, value if key is None else key, value, is_causal=self.causal_mask)

    def caches(self, *inputs: Tensor) -> dict[str, tuple[int, ...]]:
        return dict(zip(("value_cache", "key_cache"), (tuple(x.shape[1:]) for x in inputs[1:]), strict=False))

    def incremental(self, query: Tensor, *others: Tensor, positions: Tensor, **caches: Tensor) -> Tensor:
        for cache, rows in zip(caches.values(), others, strict=True):
            cache.index_copy_(-2, positions, rows)
        value = caches["value_cache"]
        mask = _visible(positions, value.shape[-2])
        return self._attend(query, caches.get("key_cache", value), value, attn_mask=mask)


@register_layer("multi_head_attention")
class MultiHeadAttention(Weighted):
    """Projects query, key and value, attends in `num_heads` heads, and projects the result.

    A fourth input is a mask (heads, query time, key time) that is added to the scores. `return_attention_weight`
    adds a second output: the weights `before` or `after` dropout. Biases follow the weights' initializer,
    regularizer and decay unless `bias_initializer` or `bias_decay` is given. `causal_mask` is not in nntrainer.
    """

    num_heads: Count = 1
    projected_key_dim: Count | None = None
    projected_value_dim: Count | None = None
    output_shape: Count | None = None
    dropout_rate: Rate = 0.0
    return_attention_weight: Literal["none", "before", "after"] = "none"
    average_attention_weight: bool = True
    causal_mask: bool = False
    bias_initializer: Initializer | None = None  # type: ignore[assignment]
    bias_decay: NonNegative | None = None  # type: ignore[assignment]

    arity = (3, 4)
    ignored_in_ini = ("bias_initializer", "bias_decay")
    examples = (
        Example((3, 4), (3, 4), (3, 4), num_heads=2, causal_mask=True),
        Example((3, 4), (5, 2), (5, 3), (2, 3, 5), num_heads=2, projected_value_dim=3, output_shape=5),
        Example((3, 4), (3, 4), (3, 4), num_heads=2, dropout_rate=0.2, return_attention_weight="after"),
    )

    def _widths(self, query: Tensor) -> tuple[int, int]:
        """Of all heads' keys, and of their values."""
        if self.projected_key_dim is None and query.shape[-1] % self.num_heads:
            raise ValueError(f"num_heads is {self.num_heads}, but must divide the query's width of {query.shape[-1]}")
        key = self.projected_key_dim or query.shape[-1] // self.num_heads
        return self.num_heads * key, self.num_heads * (self.projected_value_dim or key)

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        query, key, value = (x.shape[-1] for x in inputs[:3])
        keys, values = self._widths(inputs[0])
        shapes = {"query": (keys, query), "key": (keys, key), "value": (values, value)}
        weights = {}
        for name, shape in (shapes | {"output": (self.output_shape or query, values)}).items():
            weights[f"{name}_weight"] = self.weight(*shape, transposed=True)
            if not self.disable_bias:
                weights[f"{name}_bias"] = dataclasses.replace(
                    self.weight(shape[0]),
                    initializer=self.bias_initializer or self.weight_initializer,
                    decay=self.weight_decay if self.bias_decay is None else self.bias_decay,
                )
        return weights

    def _heads(self, inputs: tuple[Tensor, ...], weights: dict[str, Tensor]) -> list[Tensor]:
        """Query, key and value as (batch, heads, time, width)."""
        _require_same_length(*inputs[1:3])
        return [
            F.linear(x, weights[f"{name}_weight"], weights.get(f"{name}_bias"))
            .unflatten(-1, (self.num_heads, -1))
            .transpose(1, 2)
            for name, x in zip(("query", "key", "value"), _sequences(*inputs[:3]), strict=True)
        ]

    def _attend(
        self,
        inputs: tuple[Tensor, ...],
        heads: list[Tensor],
        visible: Tensor | None,
        dropout: float,
        weights: dict[str, Tensor],
        part: Part = WHOLE,
    ) -> Outputs:
        query, key, value = heads
        mask = visible
        if len(inputs) == 4:
            require_rank(inputs[3], "heads", "query time", "key time")
            mask = inputs[3] if visible is None else inputs[3].masked_fill(~visible, -math.inf)
        extra: tuple[Tensor, ...] = ()
        if self._is_fused(dropout, part):
            mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, self.causal_mask and mask is None)
        else:
            scores = query @ key.transpose(-1, -2) / math.sqrt(key.shape[-1])
            if mask is not None:
                scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
            before = scores.softmax(-1)
            after = part.dropout(before, dropout, True)
            mixed, shown = after @ value, before if self.return_attention_weight == "before" else after
            if self.return_attention_weight != "none":
                extra = (shown.mean(1, keepdim=inputs[0].ndim == 4) if self.average_attention_weight else shown,)
        y = F.linear(mixed.transpose(1, 2).flatten(2), weights["output_weight"], weights.get("output_bias"))
        return (y.unsqueeze(1) if inputs[0].ndim == 4 else y, *extra)

    def _is_fused(self, dropout: float, part: Part) -> bool:
        """The fused kernel gives no weights, and would draw for a part as if it were the whole batch."""
        return self.return_attention_weight == "none" and not (dropout and part.of_batch)

    def forward(self, *inputs: Tensor, training: bool, part: Part = WHOLE, **weights: Tensor) -> Outputs:
        visible, dropout = None, self.dropout_rate if training else 0.0
        # Without a mask input the fused kernel masks causally by itself.
        if self.causal_mask and (len(inputs) == 4 or not self._is_fused(dropout, part)):
            visible = _visible(torch.arange(inputs[0].shape[-2], device=inputs[0].device), inputs[1].shape[-2])
        return self._attend(inputs, self._heads(inputs, weights), visible, dropout, weights, part)

    def caches(self, *inputs: Tensor) -> dict[str, tuple[int, ...]]:
        return {
            name: (self.num_heads, inputs[1].shape[-2], width // self.num_heads)
            for name, width in zip(("key_cache", "value_cache"), self._widths(inputs[0]), strict=True)
        }

    def incremental(
        self, *inputs: Tensor, positions: Tensor, key_cache: Tensor, value_cache: Tensor, **weights: Tensor
    ) -> Outputs:
        query, key, value = self._heads(inputs, weights)
        heads = [query, key_cache.index_copy_(2, positions, key), value_cache.index_copy_(2, positions, value)]
        return self._attend(inputs, heads, _visible(positions, key_cache.shape[2]), 0.0, weights)


@register_layer("mol_attention")
class MolAttention(Weighted):
    """Attention by a mixture of `mol_k` logistic distributions whose centres only move forward.

    The inputs are a query (1, features), the value (time, width), the centres so far (1, mol_k) and optionally each
    sample's length. The outputs are the context (1, width) and the new centres.
    """

    unit: Count
    mol_k: Count

    arity = (3, 4)
    examples = (
        Example((1, 4), (5, 3), (1, 2), unit=4, mol_k=2),
        Example((1, 4), (5, 3), (1, 2), (1,), indices={3: 5}, unit=4, mol_k=2),
    )

    def weights(self, *inputs: Tensor) -> dict[str, Weight]:
        return {
            "weight": self.weight(self.unit, inputs[0].shape[-1], transposed=True),
            **self.bias(self.unit),
            "projection": self.weight(3 * self.mol_k, self.unit, transposed=True),
        }

    def forward(
        self, query: Tensor, value: Tensor, state: Tensor, length: Tensor | None = None, **weights: Tensor
    ) -> Outputs:
        if query.ndim < 3 or query.shape[-2] != 1 or state.shape[1:] != (*query.shape[1:-1], self.mol_k):
            raise ValueError(f"it needs a query (1, features), a value (time, width) and a state (1, {self.mol_k})")
        hidden = F.linear(query, weights["weight"], weights.get("bias")).tanh()
        step, spread, share = F.linear(hidden, weights["projection"]).chunk(3, -1)
        centre, spread = state + step.exp(), spread.exp() + 1e-8
        times = torch.arange(1, value.shape[-2] + 1, device=value.device)
        distance = times.unsqueeze(1) - centre
        mass = ((distance + 0.5) / spread).sigmoid() - ((distance - 0.5) / spread).sigmoid()
        scores = (mass * share.softmax(-1)).sum(-1).unsqueeze(-2)
        if length is not None:
            scores = scores * (times <= length.reshape(-1, *[1] * (scores.ndim - 1)))
        return scores @ value, centre


@register_layer("positional_encoding")
class PositionalEncoding(Layer):
    """Adds, at time t and column j, the sine (j even) or cosine (j odd) of t / 10000 ** (2 * (j // 2) / width)."""

    max_timestep: Count

    examples = (Example((3, 5), max_timestep=4),)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 3 or x.shape[-2] > self.max_timestep:
            raise ValueError(f"it needs (batch, time, features) with at most max_timestep = {self.max_timestep} steps")
        return self.incremental(x, positions=torch.arange(x.shape[-2], device=x.device))

    def incremental(self, x: Tensor, *, positions: Tensor) -> Tensor:
        column = torch.arange(x.shape[-1], device=x.device, dtype=torch.promote_types(x.dtype, torch.float32))
        odd = column % 2
        angle = positions.unsqueeze(1) * torch.pow(10000.0, (odd - column) / x.shape[-1])
        return x + torch.where(odd > 0, angle.cos(), angle.sin()).to(x.dtype)
