"""Pointwise ATen ops as vector code. A formula takes its op's arguments by name, and treats NaN as torch does."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from nntorch.native.emit import LANE, Value

#: Adding it to a float32 leaves the nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23
#: ln 2, as a part whose small multiples are exact and the rest.
_LN2 = 355 / 512, math.log(2) - 355 / 512
#: Formula 7.1.26 of Abramowitz and Stegun, which torch's own vectors use. It is within 1.5e-7 of erf.
_ERF_SCALE, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@dataclass(frozen=True)
class Formula:
    code: Callable[..., Value]
    #: It is only as exact as float32.
    approximate: bool = False
    #: Arguments that choose the code, with the values that there is code for. All others arrive as vectors.
    choices: Mapping[str, tuple[object, ...]] = field(default_factory=dict)


def _polynomial(x: Value, *coefficients: float) -> Value:
    """From the highest power down."""
    return reduce(lambda total, term: total.fma(x, term), coefficients[1:], x.like(coefficients[0]))


def _reduced(x: Value) -> tuple[Value, Value]:
    """An integer n and a small p with exp(x) = 2**n * (1 + p)."""
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = n.fma(-_LN2[1], n.fma(-_LN2[0], x))
    tail = _polynomial(rest, *(1 / math.factorial(power) for power in range(7, 1, -1)))
    return shifted.cast("bitcast", LANE) - x.like(_ROUNDER).cast("bitcast", LANE), tail.fma(rest * rest, rest)


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).cast("bitcast", n.code.real)


def _exp(self: Value) -> Value:
    n, p = _reduced(self.max(-104.0).min(89.0))
    # In two halves, so that the result may overflow or be subnormal.
    half = n // 2
    return (p + 1.0) * _power_of_two(half) * _power_of_two(n - half)


def _tanh(self: Value) -> Value:
    n, p = _reduced(self.intrinsic("fabs").min(10.0) * 2.0)
    scale = _power_of_two(n)
    expm1 = p.fma(scale, scale - 1.0)
    return (expm1 / (expm1 + 2.0)).intrinsic("copysign", self)


def _sigmoid(self: Value) -> Value:
    return 1.0 / (_exp(-self) + 1.0)


def _normal(x: Value) -> tuple[Value, Value]:
    """The distribution function and the density of the standard normal."""
    t, bell = 1.0 / x.intrinsic("fabs").fma(_ERF_SCALE / math.sqrt(2), 1.0), _exp(x * x * -0.5)
    beyond = _polynomial(t, *_ERF_TERMS) * t * bell * 0.5
    return (x < 0.0).select(beyond, 1.0 - beyond), bell * (1 / math.sqrt(2 * math.pi))


def _nearly_normal(x: Value) -> tuple[Value, Value]:
    """The same two, from GELU's approximation by tanh."""
    square = x * x
    t = _tanh(square.fma(_GELU_CUBIC, 1.0) * x * _GELU_SCALE)
    return t.fma(0.5, 0.5), (-t).fma(t, 1.0) * square.fma(3 * _GELU_CUBIC, 1.0) * (_GELU_SCALE / 2)


_NORMALS = {"none": _normal, "tanh": _nearly_normal}


def _gelu_backward(grad_output: Value, self: Value, approximate: str = "none") -> Value:
    distribution, density = _NORMALS[approximate](self)
    return grad_output * density.fma(self, distribution)


def _silu_backward(grad_output: Value, self: Value) -> Value:
    gate = _sigmoid(self)
    return grad_output * gate * (1.0 - gate).fma(self, 1.0)


def _clamp(self: Value, min: Value | None = None, max: Value | None = None) -> Value:
    raised = self if min is None else self.max(min)
    return raised if max is None else raised.min(max)


def _rsqrt(self: Value) -> Value:
    return 1.0 / self.intrinsic("sqrt")


_POWERS: dict[object, Callable[[Value], Value]] = {1: lambda x: x, 2: lambda x: x * x, 3: lambda x: x * x * x}
_GELU: dict[str, Any] = {"approximate": True, "choices": {"approximate": tuple(_NORMALS)}}

#: By the name of the op, without its overload.
FORMULAS = {
    "add": Formula(lambda self, other, alpha=None: self + other if alpha is None else other.fma(alpha, self)),
    "sub": Formula(lambda self, other, alpha=None: self - other if alpha is None else other.fma(-alpha, self)),
    "rsub": Formula(lambda self, other, alpha=None: other - self if alpha is None else self.fma(-alpha, other)),
    "mul": Formula(lambda self, other: self * other),
    "div": Formula(lambda self, other, rounding_mode=None: self / other, choices={"rounding_mode": (None,)}),
    "neg": Formula(lambda self: -self),
    "pow": Formula(lambda self, exponent: _POWERS[exponent](self), choices={"exponent": tuple(_POWERS)}),
    "rsqrt": Formula(_rsqrt),
    "copy": Formula(lambda source: source),
    "where": Formula(lambda condition, self, other: (condition > 0.0).select(self, other)),
    "addcmul": Formula(lambda self, tensor1, tensor2, value=1: tensor1.fma(tensor2, self), choices={"value": (1,)}),
    "clamp_min": Formula(_clamp),
    "hardtanh": Formula(lambda self, min_val=-1.0, max_val=1.0: _clamp(self, min_val, max_val)),
    "hardtanh_backward": Formula(
        lambda grad_output, self, min_val, max_val: ((self > min_val) & (self < max_val)).select(grad_output, 0.0)
    ),
    "threshold_backward": Formula(lambda grad_output, self, threshold: (self <= threshold).select(0.0, grad_output)),
    "leaky_relu": Formula(lambda self, negative_slope=0.01: (self > 0.0).select(self, self * negative_slope)),
    "sigmoid_backward": Formula(lambda grad_output, output: grad_output * (1.0 - output) * output),
    "tanh_backward": Formula(lambda grad_output, output: grad_output * (-output).fma(output, 1.0)),
    "exp": Formula(_exp, approximate=True),
    "tanh": Formula(_tanh, approximate=True),
    "sigmoid": Formula(_sigmoid, approximate=True),
    "silu": Formula(lambda self: self * _sigmoid(self), approximate=True),
    "silu_backward": Formula(_silu_backward, approximate=True),
    "gelu": Formula(lambda self, approximate="none": self * _NORMALS[approximate](self)[0], **_GELU),
    "gelu_backward": Formula(_gelu_backward, **_GELU),
}
