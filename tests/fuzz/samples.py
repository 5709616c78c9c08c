"""torch's own samples of ops and modules, each as the middle of a training step, against plain PyTorch.

    PYTHONPATH=.:tests python -m fuzz.samples [--everything] [--samples N] [--start NAME]

It is a program of its own because importing the samples freezes torch's backend flags.
"""

import argparse
import collections
import gc
import itertools
import sys
import warnings

import torch
from reference import assert_same_training, sgd
from torch import nn
from torch.testing._internal import common_methods_invocations as invocations
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import nntorch

#: The ops that have a kernel or a lowering here.
FUNCTIONAL = """adaptive_avg_pool2d avg_pool2d batch_norm conv1d conv2d conv3d conv_transpose2d cross_entropy dropout
    dropout2d embedding gelu group_norm hardtanh instance_norm interpolate layer_norm linear max_pool2d mse_loss
    nll_loss relu relu6 scaled_dot_product_attention"""
PLAIN = """add addcmul addmm baddbmm bernoulli bmm cat clamp clone div full_like log_softmax masked_fill mean mm mul
    native_batch_norm native_dropout_backward new_full pow select slice softmax stack sub sum to where zeros_like"""
OWN = {*PLAIN.split(), *(f"nn.functional.{name}" for name in FUNCTIONAL.split())}
OWN_MODULES = {"BatchNorm1d", "BatchNorm2d", "CrossEntropyLoss", "Embedding", "LSTM", "MultiheadAttention"}
#: Their results are memory that nothing has written, or depend on what lies around their argument.
UNDEFINED = ("empty", "new_empty", "as_strided", "resize")


class Sample(nn.Module):
    """Each float of the sample is scaled by a weight, so that the op reads and writes the arena."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        self.function, self.arguments = function, tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self.gains = nn.ParameterList(nn.Parameter(torch.ones_like(t), t.requires_grad) for t in tensors)
        self.last = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self):
        gains = iter(self.gains)
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor * next(gains), self.arguments)
        results = [leaf for leaf in tree_leaves(self.function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
        parts = (torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results)
        return self.last * sum((y.double() + 0.3).sin().mul(_ramp(y)).sum() for y in parts)


def _ramp(y):
    """So that elements in the wrong places change the loss."""
    return torch.linspace(1, 2, y.numel(), dtype=torch.float64).view(y.shape)


def outcome(function, args, kwargs):
    """Whether the sample "passed", was "refused", or is "unfit" because plain PyTorch cannot train through it."""
    try:
        model = Sample(function, args, kwargs)
        loss = model()
        loss.backward()
        if not all(t.isfinite().all() for t in (loss, *(w.grad for w in model.parameters() if w.grad is not None))):
            return "unfit"
    except Exception:
        return "unfit"
    model.zero_grad()
    try:
        assert_same_training(model, [[]], sgd, tolerance=1e-9, budget="min")
    except nntorch.TraceError:
        return "refused"
    return "passed"


def spread(samples, count):
    samples = list(samples)
    return samples[:: -max(len(samples) // count, 1)][:count]


def op_samples(info, count):
    for sample in spread(info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd), count):
        yield info.op, (sample.input, *sample.args), sample.kwargs


def module_samples(info, count):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for sample in spread(info.module_inputs_func(info, "cpu", torch.float64, True, training), count):
            if sample.forward_input is not None:
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                yield module.double().train(training), sample.forward_input.args, sample.forward_input.kwargs


def chosen(everything, count):
    for info in invocations.op_db:
        wanted = info.name in OWN or (everything and not info.name.startswith(UNDEFINED))
        if wanted and torch.float64 in info.supported_dtypes("cpu"):
            yield info.full_name, op_samples(info, count)
    for info in module_db:
        if everything or info.module_cls.__name__ in OWN_MODULES:
            yield info.name, module_samples(info, count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--everything", action="store_true", help="also the ops that run without a kernel of their own")
    parser.add_argument("--samples", type=int, default=1, help="how many of each")
    parser.add_argument("--start", help="skip those before this one")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    # Random ops are wrapped in this, and a forward may not set the seed.
    invocations.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    counts = collections.Counter()
    everything = chosen(options.everything, options.samples)
    for name, samples in itertools.dropwhile(lambda each: options.start not in (None, each[0]), everything):
        gc.freeze()
        torch.manual_seed(0)
        for sample in samples:
            try:
                result = outcome(*sample)
            except Exception as error:
                result = f"failed {type(error).__name__}: {' '.join(str(error).split())[:200]}"
            counts[result.split()[0]] += 1
            print(name, result, flush=True)
    print(dict(counts))
    sys.exit(counts["failed"] > 0 or not counts["passed"])


if __name__ == "__main__":
    main()
