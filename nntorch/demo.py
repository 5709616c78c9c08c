"""Train a small CNN on scikit-learn's handwritten digits: `python -m nntorch.demo`."""

import resource
import sys

import torch
from humanfriendly import format_size
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor
from torch.nn.functional import cross_entropy, interpolate

from nntorch import LayerNode, Network, TrainStep

SIDE = 28
BATCH_SIZE = 100
EPOCHS = 8
TRAINING_DIGITS = 1500


def digit_cnn() -> Network:
    """Ten logits for a grey image of 28 by 28 pixels."""
    return Network(
        [
            LayerNode("input", name="image", input_shape=(1, SIDE, SIDE)),
            LayerNode("conv2d", name="conv1", filters=16, kernel_size=(5, 5), activation="relu"),
            LayerNode("pooling2d", name="pool1", pooling="max", pool_size=(2, 2), stride=(2, 2)),
            LayerNode("conv2d", name="conv2", filters=32, kernel_size=(5, 5), activation="relu"),
            LayerNode("pooling2d", name="pool2", pooling="max", pool_size=(2, 2), stride=(2, 2), flatten=True),
            LayerNode("dropout", name="dropout", dropout_rate=0.2),
            LayerNode("fully_connected", name="logits", unit=10),
        ]
    )


def train(net: Network, images: Tensor, labels: Tensor, epochs: int) -> TrainStep:
    step = TrainStep(net, torch.optim.AdamW(net.parameters(), lr=3e-3), loss_fn=cross_entropy)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(BATCH_SIZE)]
    for rows in track(batches, description="Training"):
        step(images[rows], labels[rows])
    return step


@torch.no_grad()
def accuracy(net: Network, images: Tensor, labels: Tensor) -> float:
    return (net.eval()(images).argmax(dim=1) == labels).float().mean().item()


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    try:
        from sklearn.datasets import load_digits
    except ModuleNotFoundError:
        sys.exit("The demo's digits come with scikit-learn. Install it with `pip install scikit-learn`.")
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = interpolate(torch.from_numpy(digits.images).float()[order, None] / 16, size=SIDE, mode="bilinear")
    labels = torch.from_numpy(digits.target)[order]

    net = digit_cnn()
    torch.optim.AdamW(net.parameters())  # The first optimizer imports much of torch, which is not training's memory.
    before = _peak_resident_bytes()
    step = train(net, images[:TRAINING_DIGITS], labels[:TRAINING_DIGITS], EPOCHS)
    measured = _peak_resident_bytes() - before
    score = accuracy(net, images[TRAINING_DIGITS:], labels[TRAINING_DIGITS:])

    assert step.plan is not None
    table = Table(show_header=False)
    table.add_row(f"Accuracy on {len(images) - TRAINING_DIGITS} unseen digits", f"{score:.1%}")
    sizes = {
        "Planned peak": step.plan.peak_bytes,
        "  of which the arena": step.plan.arena_bytes,
        "Measured peak": measured,
        "Python and its libraries, not counted above": before,
    }
    for label, nbytes in sizes.items():
        table.add_row(label, format_size(nbytes, binary=True))
    Console().print(table)


if __name__ == "__main__":
    main()
