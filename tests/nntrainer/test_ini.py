import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nntorch import GraphError, LayerNode, Network, TrainStep, load_bin, load_ini, save_bin, save_ini
from nntorch.nntrainer import Adam

MODELS = Path(__file__).parents[3] / "shared" / "nntrainer" / "models"
CLEAN = """\
[model]
loss = cross
batch_size = 4
[optimizer]
type = sgd
learning_rate = 0.1
[x]
type = input
input_shape = 1:6:6
[conv]
type = conv2d
filters = 2
kernel_size = 3,3
padding = same
flatten = true
[out]
type = fully_connected
input_layers = conv
unit = 3
activation = softmax
"""


@pytest.fixture
def load(tmp_path):
    def load(text, **others):
        for name, content in {"model": text, **others}.items():
            (tmp_path / f"{name}.ini").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_ini(tmp_path / "model.ini")

    return load


def edited(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new)


SAVED_AS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "upper case": CLEAN.upper(),
    "tabs": CLEAN.replace(" = ", "\t=\t").replace("\n", "\t\n"),
    "indented keys": CLEAN.replace("\n", "\n  ").replace("  unit", "\t\t\tunit"),
    "trailing comments": CLEAN.replace("\n", '# it\'s = [a] "note"\n').replace("sgd#", "sgd ;"),
    "latin-1 accents": "# Modèle à côté\n".encode("latin-1") + CLEAN.encode(),
    "utf-8 accents": "; Größe 模型\n" + CLEAN,
    "no final newline": CLEAN.strip(),
    "quotes, spaces and brackets": edited("3,3", "[ 3, 3 ]").replace("same", '"same"').replace("1:6:6", "'1 : 6 : 6'"),
    "continued line": edited("3,3", "3,\\\n   3"),
    "repeated key and section": edited("unit = 3", "unit = 9") + "[OUT]\nunit = 8\nunit = 3\n",
    "batch in the shape": edited("1:6:6", "32:1:6:6"),
    "fraction": edited("unit = 3", "unit = 3.7"),
    "name key": edited("filters = 2", "filters = 2\nname = other"),
    "old optimizer keys": edited("[optimizer]\ntype = sgd", "optimizer = SGD\nbeta1 = 0.9"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_loads_alike(form, load):
    clean, other = load(CLEAN), load(SAVED_AS[form])
    assert other.network.summary("all") == clean.network.summary("all")
    assert (type(other.optimizer), other.scheduler.schedule) == (torch.optim.SGD, clean.scheduler.schedule)


WRONG = {
    r"section \[out\].*'unti'.*Did you mean 'unit'": edited("unit =", "unti ="),
    r"section \[out\].*unit is 'three'": edited("unit = 3", "unit = three"),
    r"section \[out\].*unit is '1e3'": edited("unit = 3", "unit = 1e3"),
    r"section \[out\].*unit has no value": edited("unit = 3", "unit = # none"),
    r"section \[conv\].*kernel_size is '3'.*two sizes": edited("3,3", "3"),
    r"section \[conv\].*flatten is 'yes'.*true or false": edited("true", "yes"),
    r"section \[conv\].*Did you mean 'conv2d'": edited("conv2d", "conv2"),
    r"section \[conv\].*Wrap an nn.Module": edited("conv2d", "backbone_nnstreamer"),
    r"section \[x\].*input_shape is '1,6,6'.*colons": edited("1:6:6", "1,6,6"),
    r"section \[optimizer\].*learning_rate is '0,1'": edited("0.1", "0,1"),
    r"section \[optimizer\].*'momentum'": edited("sgd", "sgd\nmomentum = 0.9"),
    r"section \[optimizer\].*'rmsprop'": edited("sgd", "rmsprop"),
    r"section \[optimiser\].*Did you mean 'optimizer'": edited("[optimizer]\ntype = sgd", "[optimiser]"),
    r"section \[model\].*minibatch.*batch_size": edited("batch_size", "minibatch"),
    r"section \[model\].*budget is 'lots'": edited("cross", "cross\nbudget = lots"),
    r"section \[model\].*both as a key and as a section": edited("cross", "cross\noptimizer = sgd"),
    r"section \[model\].*loss is 'mae'": edited("cross", "mae"),
    r"section \[learningratescheduler\].*decay_steps": CLEAN + "[LearningRateScheduler]\ntype = linear",
    r"section \[train_set\].*path must be given": CLEAN + "[train_set]\ntype = file",
    r"section \[net\].*Wrap an nn.Module": CLEAN + "[net]\nbackbone = net.tflite",
    r"section \[net\].*does not exist": CLEAN + "[net]\nbackbone = gone.ini",
    r"section \[net\].*includes itself": CLEAN + "[net]\nbackbone = ./model.ini",
    "'out'.*'cnv'": edited("= conv\n", "= cnv\n"),
    "'out/activation_realized'.*softmax or a sigmoid": edited("softmax", "relu"),
    r"no \[model\] section": CLEAN[CLEAN.index("[x]") :],
    "line 12: found 'filters 2'": edited("filters = 2", "filters 2"),
    "line 1: found 'loss = cross'": edited("[model]\n", ""),
    "UTF-16": CLEAN.encode("utf-16"),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_mistake_names_the_file_and_its_place(message, load):
    with pytest.raises(GraphError, match=rf"model\.ini.*{message}"):
        load(WRONG[message])


def test_a_node_knows_the_line_of_its_section(load, tmp_path):
    net = load(CLEAN).network
    assert [net[name].source_line for name in ("x", "conv/flatten_realized", "out/loss")] == [
        f"{tmp_path / 'model.ini'}:{line}" for line in (7, 10, 16)
    ]


def test_backbones_are_spliced_in_under_their_own_names(load):
    stem = "[model]\nloss = mse\n[a]\ntype = fully_connected\nunit = 2\ninput_shape = 5\ntrainable = true"
    model = load(
        "[model]\n[base]\nbackbone = middle.ini\ntrainable = false\n[head]\ntype = fully_connected\nunit = 3",
        middle='[]\nbackbone = "stem.ini"\n[copy]\ntype = output',
        stem=stem,
    )
    assert [node.name for node in model.network] == ["a", "copy", "head"]
    assert [weight.requires_grad for weight in model.network.parameters()] == [False, False, True, True]
    assert model.optimizer is None
    with pytest.raises(GraphError, match=r"model\.ini -> a\.ini -> b\.ini -> a\.ini"):
        load("[model]\n[n]\nbackbone = a.ini", a="[n]\nbackbone = b.ini", b="[n]\nbackbone = a.ini")


def test_inputs_follow_the_execution_order_unless_the_model_names_them(load):
    layers = (
        "[a]\ntype=input\ninput_shape=2\n[b]\ntype=input\ninput_shape=3\n[j]\ntype=concat\naxis=3\ninput_layers=a,b"
    )
    assert load(f"[model]\n{layers}").network.input_shapes == [(1, 1, 3), (1, 1, 2)]
    assert load(f"[model]\ninput_layers = A, B\n{layers}").network.input_shapes == [(1, 1, 2), (1, 1, 3)]


def test_an_output_with_two_consumers_is_visited_before_the_others(load):
    def reader(name, source):
        return f"[{name}]\ntype = identity\ninput_layers = {source}\n"

    head = "[model]\n[s]\ntype = split\naxis = 3\ninput_shape = 2\n"
    net = load(head + reader("p", "s(0)") + reader("q", "s(1)") + reader("r", "s(1)")).network
    assert [node.name for node in net.execution_order] == ["s", "p", "r", "q"]


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ("[LearningRateScheduler]\ntype = step\nlearning_rate = 3, 2, 1\niteration = 1, 2", [3, 3, 2, 1, 1]),
        (
            "[LearningRateScheduler]\ntype = linear\nmax_learning_rate = 4\nmin_learning_rate = 1\ndecay_steps = 3",
            [4, 3, 2, 1, 1],
        ),
        ("[LearningRateScheduler]\ntype = constant\nlearning_rate = 0.0000014", [1.4e-6] * 5),
        ("[optimizer]\nlearning_rate = 0.0000014", [1e-6] * 5),
        ("[optimizer]\nlearning_rate = 4e-7", [4e-7] * 5),
        ("[optimizer]\nlearning_rate = 1\ndecay_rate = 0.25\ndecay_steps = 2", [1, 0.5, 0.25, 0.125, 0.0625]),
    ],
)
def test_rates(keys, rates, load):
    model = load(CLEAN + keys)
    for rate in rates:
        assert model.optimizer.param_groups[0]["lr"] == pytest.approx(rate)
        model.optimizer.step()
        model.scheduler.step()


@pytest.mark.parametrize("planned", [False, True])
def test_adamw_decays_every_weight_itself_and_ignores_the_layers_key(planned, load):
    model = load(
        edited("sgd", "adamw\nweight_decay = 0.5\nepsilon = 0.01") + "weight_decay = 7\nbias_initializer = ones"
    )
    net, batch = model.network, (torch.randn(4, 1, 6, 6), torch.eye(3)[[0, 1, 2, 0]].view(4, 1, 1, 3))
    assert net["out"].layer.weight_decay == 0
    net(*batch).backward()
    size = 0.1 * math.sqrt(0.001) / 0.1
    expected = [0.95 * w - size * 0.1 * w.grad / ((0.001 * w.grad**2).sqrt() + 0.01) for w in net.parameters()]
    if planned:
        step = model.train_step()
        step(*batch)
        assert sum(op.phase == "apply_gradient" for op in step.plan.steps) >= 4
    else:
        model.optimizer.step()
    assert_close(list(net.parameters()), expected)


def test_fsu_keeps_the_weights_on_disk(load, tmp_path):
    text = edited("cross", f"cross\nfsu = true\nfsu_path = {tmp_path}").replace("unit = 3", "unit = 4000")
    model = load(text)
    plan = model.train_step().plan_for(*model.network.example_batch())
    assert plan.tensors["out:weight"].swapped


def test_export_pads_shapes_and_keeps_the_order_of_inputs_and_weights(tmp_path):
    net = Network(
        [
            LayerNode("input", name="Signal", input_shape=(2, 6)),
            LayerNode("input", name="signal", input_shape=(4,)),
            LayerNode("conv1d", name="model", filters=3, kernel_size=3, activation="tanh", input_layers="Signal"),
            LayerNode("batch_normalization", name="bn"),
            LayerNode("lstm", name="0#r", unit=4),
            LayerNode("fully_connected", name="side", unit=4, input_layers="signal"),
            LayerNode("concat", name="both", axis=1, input_layers=["0#r", "side"]),
        ],
        loss="mse",
    )
    save_ini(net, tmp_path / "m.ini", Adam(net.parameters(), lr=1.4e-6), epochs=7)
    save_bin(net, tmp_path / "m.bin")
    model = load_ini(tmp_path / "m.ini")
    load_bin(model.network, tmp_path / "m.bin")
    batch = [torch.randn_like(zeros) for zeros in net.example_batch(5)]
    padded = [x.view(zeros.shape) for x, zeros in zip(batch, model.network.example_batch(5), strict=True)]
    assert_close(model.network(*padded), net(*batch))
    assert (model.epochs, type(model.optimizer), model.scheduler.get_last_lr()) == (7, Adam, [1.4e-6])


def test_what_an_ini_file_cannot_say_is_refused(tmp_path):
    with pytest.raises(GraphError, match=r"'m'.*wrapped"):
        save_ini(Network([LayerNode(nn.Linear(2, 2), name="m", input_shape=(2,))]), tmp_path / "m.ini")
    net = Network([LayerNode("fully_connected", unit=1, input_shape=(2,))])
    with pytest.raises(GraphError, match="RMSprop"):
        save_ini(net, tmp_path / "m.ini", torch.optim.RMSprop(net.parameters()))
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not MODELS.exists(), reason="needs nntrainer's own models beside the checkout")
@pytest.mark.parametrize(
    "path", [p for p in sorted(MODELS.glob("*.ini")) if "simple_fc" not in p.name], ids=lambda p: p.stem
)
def test_nntrainers_own_models_take_a_planned_step(path):
    model = load_ini(path)
    batch = [torch.rand_like(zeros) for zeros in model.network.example_batch(2)]
    state = torch.get_rng_state()
    with torch.no_grad():
        expected = model.network(*batch)
    torch.set_rng_state(state)
    last = list(model.network.parameters())[-1]
    before = last.detach().clone()
    assert_close(TrainStep(model.network, model.optimizer)(*batch), expected, rtol=1e-3, atol=1e-5)
    assert not torch.equal(last, before)
