"""Height and time of `planner.pack`.

python -m benchmarks.packing                    # lifespans shaped like a training step, up to 100,000 buffers
python -m benchmarks.packing FOLDER             # every CSV in a folder, with 10 s each
"""

import random
import statistics
import time
from pathlib import Path
from typing import Annotated

import typer

from planner.packing import Buffer, height, lower_bound, pack
from planner.packing.csvfile import read_buffers


def training_step(count: int) -> list[Buffer]:
    """Each layer saves an activation and its statistics for backward, and has three short-lived tensors."""
    choices, layers = random.Random(0), count // 5
    buffers = []
    for layer in range(layers):
        forward, backward = 2 * layer, 5 * layers - 3 * layer - 3
        nbytes = choices.choice([1, 3, 4, 12]) * 2**18 + choices.randrange(64) * 64
        buffers += [
            Buffer(f"{layer}:output", nbytes, forward, backward + 2),
            Buffer(f"{layer}:statistics", 4096, forward, backward + 2),
            Buffer(f"{layer}:temporary", nbytes, forward, forward + 2),
            # Every third gradient also feeds a skip connection, and so lives longer.
            Buffer(f"{layer}:output:grad", nbytes, backward, backward + choices.choice([4, 4, 13])),
            Buffer(f"{layer}:weight:grad", choices.randrange(2**22), backward + 1, backward + 3),
        ]
    return buffers


def measure(name: str, buffers: list[Buffer], alignment: int, time_limit: float | None) -> float:
    began = time.perf_counter()
    offsets = pack(buffers, alignment=alignment, time_limit=time_limit)
    seconds = time.perf_counter() - began
    ratio = height(buffers, offsets) / lower_bound(buffers, alignment=alignment)
    print(f"{name:32} {len(buffers):8,} buffers  {ratio:.4f} x bound  {seconds:6.2f} s", flush=True)
    return ratio


def main(
    folder: Annotated[Path | None, typer.Argument(exists=True, file_okay=False)] = None,
    pattern: str = "*.csv",
    time_limit: Annotated[float, typer.Option(help="Seconds for each file; 0 packs without a limit.")] = 10,
) -> None:
    if folder is None:
        for count in (2_000, 12_500, 25_000, 50_000, 100_000):
            measure("training step", training_step(count), 64, None)
        return
    ratios = [measure(path.stem, read_buffers(path), 1, time_limit or None) for path in sorted(folder.glob(pattern))]
    print(f"geometric mean {statistics.geometric_mean(ratios):.4f}")


if __name__ == "__main__":
    typer.run(main)
