"""Train a small convolutional network on scikit-learn's digits, with the data shared out among processes.

    torchrun --standalone --nproc-per-node 2 examples/data_parallel.py --budget 100MiB

It uses NCCL where there is a GPU for each process, and gloo on the CPU otherwise.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
import typer
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import nntorch

HELD_OUT = 297


def block(channels: int, out: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, out, 3, padding=1), nn.BatchNorm2d(out), nn.ReLU(), nn.MaxPool2d(2))


def train(device: torch.device, epochs: int, budget: str | None) -> float:
    """Returns the accuracy on held-out digits, which is the same on every rank."""
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(classes)
    data = TensorDataset(images[HELD_OUT:], labels[HELD_OUT:])
    sampler: DistributedSampler[TensorDataset] = DistributedSampler(data)  # It gives all ranks as many batches.
    loader = DataLoader(data, batch_size=32, sampler=sampler)

    model = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    step = nntorch.TrainStep(model, optimizer, F.cross_entropy, budget=budget, process_group=dist.group.WORLD)

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        loss = torch.stack([step(x.to(device), y.to(device)) for x, y in loader]).mean()
        dist.all_reduce(loss)  # A step returns the loss of its own rank's batch.
        if dist.get_rank() == 0:
            print(f"Epoch {epoch + 1}: loss {loss / dist.get_world_size():.3f}")

    with torch.no_grad():
        guesses = model.eval()(images[:HELD_OUT].to(device)).argmax(1).cpu()
    return (guesses == labels[:HELD_OUT]).float().mean().item()


def main(epochs: int = 5, budget: str | None = None) -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    accuracy = train(device, epochs, budget)
    if dist.get_rank() == 0:
        print(f"Accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
