"""A wide MLP whose layers are divided among processes, each of which holds only its part of the weights.

torchrun --standalone --nproc-per-node 2 examples/partitioned_mlp.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
import typer
from humanfriendly import format_size

from nntorch import LayerNode, Network, TrainStep, save_checkpoint


def main(steps: int = 100, width: int = 2048, checkpoint: Path | None = None) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    network = Network(
        [
            LayerNode("input", input_shape=(64,)),
            LayerNode("fully_connected", unit=width, activation="relu"),
            LayerNode("fully_connected", unit=width, activation="relu"),
            LayerNode("fully_connected", unit=10, partition_dim=0),  # The small head divides the batch instead.
            LayerNode("cross_softmax", partition_dim=0),
        ],
        partition_dim=1,
        process_group=dist.group.WORLD,
    )
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-4)
    step, losses = TrainStep(network, optimizer), []
    for _ in range(steps):
        x = torch.randn(64, 64)  # The same on every rank, since all continue from rank 0's random state.
        losses.append(step(x, x[:, :10].argmax(1)).item())
    assert step.plan is not None
    peak = format_size(step.plan.peak_bytes, binary=True)
    print(f"Rank {dist.get_rank()}: loss {losses[0]:.2f} to {losses[-1]:.2f}, planned peak {peak}\n", end="")
    if checkpoint:
        save_checkpoint(checkpoint, network, optimizer)  # The network without a process_group loads it.
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
