"""Fine-tune the pretrained distilgpt2 on a text file.

python examples/finetune_gpt2.py book.txt --budget 1.2GiB --output tuned/
python examples/finetune_gpt2.py book.txt --steps 20 --compare
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from humanfriendly import format_size
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import nntorch

console = Console()


def load(name: str, learning_rate: float) -> tuple[Any, torch.optim.Optimizer]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    return model, torch.optim.AdamW(model.parameters(), lr=learning_rate)


def plain_step(model: Any, optimizer: torch.optim.Optimizer) -> Callable[..., Tensor]:
    """What `nntorch.TrainStep(model, optimizer)` replaces."""

    def step(**inputs: Any) -> Tensor:
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def train(step: Callable[..., Any], batches: Tensor, seed: int, label: str) -> list[float]:
    torch.manual_seed(seed)  # For dropout.
    progress = track(batches, description=label, console=console)
    return [step(input_ids=tokens, labels=tokens, use_cache=False).item() for tokens in progress]


def print_losses(curves: dict[str, list[float]]) -> None:
    table = Table("step", *(f"loss, {label}" for label in curves))
    rows = list(enumerate(zip(*curves.values(), strict=True), start=1))
    for number, losses in [*rows[: -1 : max(1, len(rows) // 10)], rows[-1]]:
        table.add_row(str(number), *(f"{loss:.5f}" for loss in losses))
    console.print(table)
    if len(curves) > 1:
        console.print(f"Largest difference: {max(max(losses) - min(losses) for _, losses in rows):.1e}")


def main(
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A UTF-8 text file.")],
    budget: Annotated[str | None, typer.Option(help='Peak memory for training, as "1.2GiB" or "min".')] = None,
    compare: Annotated[bool, typer.Option(help="Train again in plain PyTorch, and show both loss curves.")] = False,
    output: Annotated[Path | None, typer.Option(file_okay=False, help="A folder for the tuned model.")] = None,
    pretrained: Annotated[str, typer.Option(help="A Hugging Face model or a folder.")] = "distilbert/distilgpt2",
    steps: Annotated[int, typer.Option(min=1)] = 100,
    batch_size: Annotated[int, typer.Option(min=1)] = 4,
    length: Annotated[int, typer.Option(min=2, help="Tokens in each sample.")] = 128,
    learning_rate: float = 5e-5,
    seed: int = 0,
) -> None:
    """Fine-tune a causal language model on random passages of TEXT."""
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    tokens = torch.tensor(tokenizer.encode(text.read_text(encoding="utf-8"), verbose=False))
    if len(tokens) < length:
        raise typer.BadParameter(f"{text} has {len(tokens)} tokens, fewer than --length {length}.")
    torch.manual_seed(seed)
    passages = tokens.unfold(0, length, 1)
    batches = passages[torch.randint(len(passages), (steps, batch_size))]

    model, optimizer = load(pretrained, learning_rate)
    step = nntorch.TrainStep(model, optimizer, budget=budget)
    try:
        curves = {"nntorch": train(step, batches, seed, "nntorch")}
    except nntorch.BudgetError as error:
        raise typer.BadParameter(str(error), param_hint="--budget") from error
    assert step.plan is not None
    console.print(f"Planned peak: {format_size(step.plan.peak_bytes, binary=True)}")
    if output is not None:
        model.save_pretrained(output)
        tokenizer.save_pretrained(output)

    if compare:
        del step, model, optimizer
        curves["PyTorch"] = train(plain_step(*load(pretrained, learning_rate)), batches, seed, "PyTorch")
    print_losses(curves)


if __name__ == "__main__":
    typer.run(main)
