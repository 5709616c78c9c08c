"""Fine-tune a pretrained timm ResNet on a folder that has one subfolder of images for each class.

    python examples/finetune_resnet.py photos/ tuned/ --budget 500MiB

Stop it at any time: the same command goes on from the last checkpoint. The result needs only timm:

    model = timm.create_model("local-dir:tuned/", pretrained=True)
"""

from pathlib import Path
from typing import Annotated

import timm
import torch
import typer
from humanfriendly import format_size
from torch.nn.functional import cross_entropy
from torchvision.datasets import ImageFolder

import nntorch


def main(
    images: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A subfolder for each class.")],
    output: Annotated[Path, typer.Argument(file_okay=False, help="A folder for the checkpoint and the model.")],
    budget: Annotated[str | None, typer.Option(help='Peak memory for training, as "500MiB" or "min".')] = None,
    pretrained: Annotated[str, typer.Option(help="A timm model, or local-dir:FOLDER.")] = "resnet18.a1_in1k",
    steps: Annotated[int, typer.Option(min=1, help="In all, those already run included.")] = 200,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 10,
    batch_size: Annotated[int, typer.Option(min=2)] = 32,
    learning_rate: float = 1e-3,
) -> None:
    """Train a classifier of IMAGES, and write it to OUTPUT."""
    torch.manual_seed(0)
    data = ImageFolder(images)
    model = timm.create_model(pretrained, pretrained=True, num_classes=len(data.classes)).train()
    data.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model), is_training=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    step = nntorch.TrainStep(model, optimizer, cross_entropy, budget=budget)

    output.mkdir(parents=True, exist_ok=True)
    checkpoint = output / "checkpoint.safetensors"
    done = nntorch.load_checkpoint(checkpoint, model, optimizer)["steps"] if checkpoint.exists() else 0
    # One batch is filled again and again: stacking a list of images would hold a second one, outside the budget.
    batch_size = min(batch_size, len(data))
    pixels, labels = torch.empty(batch_size, *data[0][0].shape), torch.empty(batch_size, dtype=torch.int64)
    for number in range(done + 1, steps + 1):
        # A checkpoint holds torch's random state, so a resumed run draws the batches of an unbroken one.
        for slot, row in enumerate(torch.randperm(len(data))[:batch_size].tolist()):
            pixels[slot], labels[slot] = data[row]
        try:
            loss = step(pixels, labels)
        except nntorch.BudgetError as error:
            raise typer.BadParameter(str(error), param_hint="--budget") from error
        print(f"Step {number}/{steps}: loss {loss:.4f}")
        if number % save_every == 0 or number == steps:
            nntorch.save_checkpoint(checkpoint, model, optimizer, progress={"steps": number})

    if step.plan is not None:
        print(f"Planned peak: {format_size(step.plan.peak_bytes, binary=True)}")
    timm.models.save_for_hf(model, output, {"label_names": data.classes}, safe_serialization=True)


if __name__ == "__main__":
    typer.run(main)
