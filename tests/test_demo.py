import re
from pathlib import Path

import numpy as np
import pytest
import torch

from nntorch import demo

MNIST = Path(__file__).parents[2] / "shared" / "nntrainer" / "models" / "mnist_trainingSet.dat"


def test_the_demo_learns_and_reports_its_memory(capsys, monkeypatch):
    monkeypatch.setattr(demo, "EPOCHS", 3)
    demo.main()
    printed = capsys.readouterr().out
    assert float(re.search(r"unseen digits\D+([\d.]+)%", printed)[1]) >= 85
    assert re.search(r"Planned peak\D+[\d.]+ MiB", printed) and "Measured peak" in printed


@pytest.mark.skipif(not MNIST.exists(), reason="needs nntrainer's MNIST digits beside the checkout")
def test_a_cnn_trained_on_800_mnist_digits_gets_90_percent_of_200_others():
    torch.manual_seed(0)
    samples = torch.from_numpy(np.fromfile(MNIST, dtype="<f4")).view(1000, 28 * 28 + 10)[torch.randperm(1000)]
    images, labels = samples[:, :-10].view(-1, 1, 28, 28), samples[:, -10:].argmax(dim=1)
    images = images / images.max()
    net = demo.digit_cnn()
    demo.train(net, images[:800], labels[:800], epochs=10)
    assert demo.accuracy(net, images[800:], labels[800:]) >= 0.9
