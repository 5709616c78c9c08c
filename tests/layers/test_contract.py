"""What every layer must do. A layer is tested here by being registered, once for each of its `examples`."""

import copy

import pytest
import torch
from torch import nn

import nntorch
from nntorch import LayerNode, Network, TrainStep
from nntorch.layers import LAYERS, Loss
from nntorch.layers.base import as_tuple

BATCH = 3
EXAMPLES = {
    f"{name}-{number}": (name, example)
    for name, cls in LAYERS.items()
    if name == cls.type_name
    for number, example in enumerate(cls.examples)
}
every_example = pytest.mark.parametrize(("name", "example"), EXAMPLES.values(), ids=EXAMPLES)


def build(name, example, **options):
    """The layer alone, with a batch for it: its inputs, and its label if it is a loss."""
    torch.manual_seed(0)
    sources = [LayerNode("input", name=f"x{k}", input_shape=shape) for k, shape in enumerate(example.shapes)]
    node = LayerNode(name, name="node", input_layers=[source.name for source in sources], **example.properties)
    net = Network([*sources, node], batch_size=BATCH, **options)
    if torch.get_default_device().type != "meta":
        node = net["node"]
        node.set_weights({key: torch.rand(value.shape) + 0.1 for key, value in node.get_weights().items()})
    # Positive values below 1 suit roots, quotients and probabilities alike.
    batch = [torch.rand_like(zeros) * 0.8 + 0.1 for zeros in net.example_batch()]
    for k, bound in example.indices.items():
        batch[k] = torch.randint(bound, batch[k].shape)
    return net, batch


def doubled(batch):
    return [x.double() if x.is_floating_point() else x for x in batch]


class Scaled(nn.Module):
    """Puts a weight before each input, so that training needs the layer's derivative, and returns a loss."""

    def __init__(self, net):
        super().__init__()
        self.net, self.gains = net, nn.Parameter(torch.ones(len(net.input_shapes) + 1))

    def forward(self, *batch):
        count = len(self.gains) - 1
        inputs = [x * self.gains[k] if x.is_floating_point() else x for k, x in enumerate(batch[:count])]
        return sum((y * self.gains[-1:]).sin().mean() for y in as_tuple(self.net(*inputs, *batch[count:])))


@every_example
def test_it_gives_the_shapes_that_it_declared_with_and_without_memory(name, example):
    for device in ("cpu", "meta"):
        with torch.device(device):
            net, batch = build(name, example)
        for training in (True, False):
            outputs = as_tuple(net.train(training).predict(*batch[: len(example.shapes)]))
            assert tuple(y.shape[1:] for y in outputs) == net["node"].output_shapes
            assert all(len(y) == (BATCH if batch else 1) for y in outputs)


@every_example
def test_its_gradients_match_finite_differences(name, example):
    if name in ("constant_derivative", "cast"):
        pytest.skip("its derivative is defined otherwise, or it rounds")
    net, batch = build(name, example)
    model, batch = Scaled(net).double(), doubled(batch)
    trained = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}

    def loss(*weights):
        torch.manual_seed(1)
        return torch.func.functional_call(model, dict(zip(trained, weights, strict=True)), tuple(batch))

    # Outside a loss node a regularizer adds to the gradient only.
    if "weight_regularizer" in example.properties:
        net.set_properties("node", weight_regularizer="none")
    assert torch.autograd.gradcheck(loss, tuple(trained.values()), fast_mode=True)


@every_example
def test_it_trains_and_infers_from_a_plan_as_it_does_plainly(name, example):
    net, batch = build(name, example)
    planned, batch = Scaled(net).double(), doubled(batch)
    plain = copy.deepcopy(planned)
    step = TrainStep(planned, torch.optim.SGD(planned.parameters(), 0.05), poison=True)
    optimizer = torch.optim.SGD(plain.parameters(), 0.05)
    for seed in range(2):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        expected = plain(*batch)
        expected.backward()
        optimizer.step()
        torch.manual_seed(seed)
        torch.testing.assert_close(step(*batch), expected)
    torch.testing.assert_close(planned.state_dict(), plain.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(nntorch.compile(planned.eval(), poison=True)(*batch), plain.eval()(*batch))


@every_example
def test_it_gives_the_same_through_an_ini_and_a_bin_file(name, example, tmp_path):
    net, batch = build(name, example)
    nntorch.save_ini(net, tmp_path / "model.ini")
    nntorch.save_bin(net, tmp_path / "model.bin")
    loaded = nntorch.load_ini(tmp_path / "model.ini").network
    nntorch.load_bin(loaded, tmp_path / "model.bin")
    padded = [x.float().view(zeros.shape) for x, zeros in zip(batch, loaded.example_batch(), strict=True)]
    for found, expected in zip(as_tuple(loaded.eval()(*padded)), as_tuple(net.eval()(*batch)), strict=True):
        assert found.ndim == 4 or issubclass(LAYERS[name], Loss)
        torch.testing.assert_close(found.flatten(), expected.flatten())


@every_example
def test_it_runs_in_16_bits(name, example):
    net, batch = build(name, example)
    narrow, _ = build(name, example, model_tensor_type="BF16-BF16")
    torch.testing.assert_close(as_tuple(narrow.eval()(*batch)), as_tuple(net.eval()(*batch)), atol=0.1, rtol=0.1)
    Scaled(narrow.train())(*batch).backward()
    assert all(w.grad.dtype == torch.float32 for w in narrow.parameters() if w.grad is not None)


@every_example
def test_its_properties_rebuild_it(name, example):
    node = build(name, example)[0]["node"]
    assert LayerNode(name, **node.get_properties()).spec == node.clone().spec == node.spec
