"""Fine-tune a pretrained language model on a text file, with LoRA.

    python examples/finetune_lora.py book.txt adapter/ --budget 700MiB

Stop it at any time: the same command goes on from the last checkpoint. The result needs only peft:

    model = peft.AutoPeftModelForCausalLM.from_pretrained("adapter/")
"""

from pathlib import Path
from typing import Annotated

import torch
import typer
from humanfriendly import format_size
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import nntorch


def main(
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A UTF-8 text file.")],
    output: Annotated[Path, typer.Argument(file_okay=False, help="A folder for the checkpoint and the adapter.")],
    budget: Annotated[str | None, typer.Option(help='Peak memory for training, as "700MiB" or "min".')] = None,
    pretrained: Annotated[str, typer.Option(help="A Hugging Face model or a folder.")] = "distilbert/distilgpt2",
    steps: Annotated[int, typer.Option(min=1, help="In all, those already run included.")] = 200,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 10,
    batch_size: Annotated[int, typer.Option(min=1)] = 4,
    length: Annotated[int, typer.Option(min=2, help="Tokens in each sample.")] = 256,
    rank: Annotated[int, typer.Option(min=1)] = 8,
    learning_rate: float = 1e-3,
) -> None:
    """Train an adapter on random passages of TEXT, and write it to OUTPUT."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    tokens = torch.tensor(tokenizer.encode(text.read_text(encoding="utf-8"), verbose=False))
    if len(tokens) < length:
        raise typer.BadParameter(f"{text} has {len(tokens)} tokens, fewer than --length {length}.")
    passages = tokens.unfold(0, length, 1)

    base = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank)).train()
    # Checkpoints of this list leave out the frozen weights, which are nearly all of the model.
    adapter = torch.nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad)
    optimizer = torch.optim.AdamW(adapter.parameters(), lr=learning_rate)
    step = nntorch.TrainStep(model, optimizer, budget=budget)

    output.mkdir(parents=True, exist_ok=True)
    checkpoint = output / "checkpoint.safetensors"
    done = nntorch.load_checkpoint(checkpoint, adapter, optimizer)["steps"] if checkpoint.exists() else 0
    for number in range(done + 1, steps + 1):
        # A checkpoint holds torch's random state, so a resumed run draws the batches of an unbroken one.
        batch = passages[torch.randint(len(passages), (batch_size,))]
        try:
            loss = step(input_ids=batch, labels=batch)
        except nntorch.BudgetError as error:
            raise typer.BadParameter(str(error), param_hint="--budget") from error
        print(f"Step {number}/{steps}: loss {loss:.4f}")
        if number % save_every == 0 or number == steps:
            nntorch.save_checkpoint(checkpoint, adapter, optimizer, progress={"steps": number})

    if step.plan is not None:
        print(f"Planned peak: {format_size(step.plan.peak_bytes, binary=True)}")
    model.save_pretrained(output)


if __name__ == "__main__":
    typer.run(main)
