"""A Lightning module with one line changed. A small convolutional network finds the bright quarter of an image.

python examples/lightning_trainer.py
"""

from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import nntorch


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        features = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(4)]
        self.net = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(8 * 4 * 4, 4))

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


def quarters(count: int) -> DataLoader[Any]:
    labels = torch.randint(4, (count,))
    bright = F.interpolate(F.one_hot(labels, 4).view(-1, 1, 2, 2).float(), scale_factor=8)
    return DataLoader(TensorDataset(torch.randn(count, 1, 16, 16) + bright, labels), batch_size=32)


def main(planned: bool = True, epochs: int = 3) -> dict[str, Any]:
    lightning.seed_everything(0)
    model = Classifier()
    if planned:
        model = nntorch.compile(model, budget="256MiB")  # The one line.

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, gradient_clip_val=1.0, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, quarters(300), quarters(50))
    return {"loss": float(trainer.callback_metrics["loss"]), "plan": getattr(model, "plan", None)}


if __name__ == "__main__":
    results = main()
    print(f"validation loss {results['loss']:.3f}, peak {results['plan'].peak_bytes / 2**20:.0f} MiB")
