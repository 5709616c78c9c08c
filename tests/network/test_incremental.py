import pytest
import torch
from torch.testing import assert_close

from nntorch import GraphError, Incremental, LayerNode, Network, load_bin, load_ini, save_bin, save_ini

LENGTH = 7
MIXERS = {
    "multi_head_attention": {"num_heads": 2, "causal_mask": True, "input_layers": "norm,norm,norm"},
    "attention": {"causal_mask": True, "scaled_dot_product": True, "input_layers": "norm,pos"},
    "lstm": {"unit": 8, "return_sequences": True},
}


def language_model(mixer="multi_head_attention", *more):
    torch.manual_seed(0)
    return Network(
        [
            LayerNode("embedding", name="embed", in_dim=11, out_dim=8, input_shape=(LENGTH,)),
            LayerNode("positional_encoding", name="pos", max_timestep=LENGTH),
            LayerNode("layer_normalization", name="norm", axis=2),
            LayerNode(mixer, name="mix", **MIXERS[mixer]),
            LayerNode("dropout", name="drop", dropout_rate=0.5),
            LayerNode("addition", input_layers=["pos", "drop"], activation="gelu"),
            *more,
            LayerNode("fully_connected", unit=11, shared_weights={"weight": "embed:weight"}),
            LayerNode("cross_softmax"),
        ]
    )


def in_pieces(decoder, tokens, axis):
    bounds = [(0, 3), (3, 4), (4, 5), (5, LENGTH)]
    return torch.cat([decoder(tokens[..., start:stop], start=start, stop=stop) for start, stop in bounds], axis)


@pytest.mark.parametrize("mixer", MIXERS)
def test_it_equals_the_full_causal_forward(mixer):
    net = language_model(mixer)
    decoder = Incremental(net, batch_size=2)
    sequences = torch.randint(11, (2, 2, LENGTH))
    found = [in_pieces(decoder, tokens, 1) for tokens in sequences]
    assert net["drop"].training
    assert_close(found, [net.eval()(tokens) for tokens in sequences])


def test_an_ini_model_has_its_positions_on_the_height(tmp_path):
    net, tokens = language_model().eval(), torch.randint(11, (1, LENGTH))
    save_ini(net, tmp_path / "m.ini")
    save_bin(net, tmp_path / "m.bin")
    loaded = load_ini(tmp_path / "m.ini").network
    loaded.set_properties("mix", causal_mask=False)
    load_bin(loaded, tmp_path / "m.bin")
    assert_close(in_pieces(Incremental(loaded), tokens.float().view(1, 1, 1, -1), 2)[:, 0], net(tokens))


def test_one_plan_serves_every_position_and_counts_the_caches():
    decoder, token = Incremental(language_model(), batch_size=5), torch.zeros(5, 1)
    decoder(token, start=0, stop=1)
    plan = decoder.plan
    decoder(token, start=1, stop=2)
    assert decoder.plan is plan and all(step.phase == "forward" for step in plan.steps)
    assert [tensor.nbytes for name, tensor in plan.tensors.items() if name.endswith("_cache")] == [
        5 * LENGTH * 8 * 4
    ] * 2


def test_what_would_not_equal_the_full_forward_is_refused():
    with pytest.raises(GraphError, match=r"'over_time'.*mix the positions"):
        Incremental(language_model("lstm", LayerNode("layer_normalization", name="over_time", axis=1)))
    decoder = Incremental(language_model())
    with pytest.raises(ValueError, match="only the positions before 0"):
        decoder(torch.zeros(1, 1), start=2, stop=3)
    with pytest.raises(ValueError, match=r"\[0, 7\)"):
        decoder(torch.zeros(1, 8), start=0, stop=8)
    with pytest.raises(GraphError, match=r"'embed'.*\(1, 3\).*2 position"):
        decoder(torch.zeros(1, 3), start=0, stop=2)
