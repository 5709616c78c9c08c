"""A character-level GRU, unrolled as in SINGA, that learns a text file and then writes more of it.

python examples/char_rnn.py book.txt --steps 500
"""

from pathlib import Path
from typing import Annotated

import torch
import typer
from humanfriendly import format_size
from rich.progress import track
from torch import Tensor

from nntorch import LayerNode, Network, TrainStep


def training_network(characters: int, length: int, units: int) -> Network:
    """Takes `length + 1` characters. Copy t reads character t and predicts character t + 1."""
    return Network(
        [
            LayerNode("input", name="data", input_shape=(length + 1,), unroll_len=1),
            LayerNode("select_step", name="character", unroll_conn_type="one_to_all"),
            LayerNode("one_hot", name="onehot", num_class=characters),
            LayerNode("grucell", name="gru", unit=units),
            LayerNode("fully_connected", name="scores", unit=characters),
            LayerNode("select_step", name="label", offset=1, input_layers="data", unroll_conn_type="one_to_all"),
            LayerNode("cross_softmax", name="loss", input_layers=["scores", "label"]),
        ],
        unroll_len=length,
        clip_grad_by_norm=length,
    )


def writing_network(trained: Network, characters: int, units: int) -> Network:
    """One step, from a character and a state to the next scores and state, with the trained network's weights."""
    return Network(
        [
            LayerNode("one_hot", name="onehot", num_class=characters, input_shape=()),
            LayerNode("input", name="state", input_shape=(units,)),
            LayerNode("grucell", name="gru", unit=units, input_layers=["onehot", "state"]),
            LayerNode("fully_connected", name="scores", unit=characters),
            LayerNode("identity", name="next_state", input_layers="gru"),
        ],
        weights_from=trained,
    )


@torch.no_grad()
def write(network: Network, first: Tensor, count: int) -> list[int]:
    written, state = [first], network.example_batch()[1]
    for _ in range(count):
        scores, state = network(written[-1], state)
        written.append((scores / 0.7).softmax(-1).multinomial(1)[0])
    return torch.cat(written).tolist()


def main(
    text_file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    steps: Annotated[int, typer.Option(min=1)] = 500,
    length: Annotated[int, typer.Option(min=2, help="How many steps to unroll.")] = 50,
    units: Annotated[int, typer.Option(min=1)] = 256,
    batch_size: Annotated[int, typer.Option(min=1)] = 50,
    learning_rate: float = 5e-3,
    budget: str | None = None,
) -> None:
    text = text_file.read_text(encoding="utf-8-sig", errors="replace")
    if len(text) <= length:
        raise typer.BadParameter(f"{text_file} has {len(text)} characters, but needs more than --length {length}.")
    alphabet = sorted(set(text))
    number = {character: index for index, character in enumerate(alphabet)}
    windows = torch.tensor([number[character] for character in text]).unfold(0, length + 1, 1)

    torch.manual_seed(0)
    network = training_network(len(alphabet), length, units)
    step = TrainStep(network, torch.optim.Adam(network.parameters(), learning_rate), budget=budget)
    losses = [
        step(windows[torch.randint(len(windows), (batch_size,))]).item() / length
        for _ in track(range(steps), description="Training")
    ]
    assert step.plan is not None
    print(f"{len(network)} nodes, planned peak {format_size(step.plan.peak_bytes, binary=True)}")
    print(f"Loss per character: {losses[0]:.2f} at first, {losses[-1]:.2f} after {steps} steps\n")
    written = write(writing_network(network, len(alphabet), units), windows[0, :1], 300)
    print("".join(alphabet[index] for index in written))


if __name__ == "__main__":
    typer.run(main)
