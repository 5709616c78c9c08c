"""The fine-tuning examples on tiny local models: stopped and resumed, they give what unbroken plain PyTorch gives."""

import runpy
from functools import partial
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers
from torchvision.utils import save_image

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / name))["main"]


class PlainStep:
    plan = None

    def __init__(self, model, optimizer, loss_fn=None, budget=None):
        self.model, self.optimizer, self.loss_fn = model, optimizer, loss_fn

    def __call__(self, *batch, **inputs):
        loss = self.loss_fn(self.model(batch[0]), batch[1]) if self.loss_fn else self.model(**inputs).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def assert_resumes_to_plain_pytorchs_result(main, load, folder, monkeypatch):
    def ctrl_c_after_step_three(text):
        if text.startswith("Step 3"):
            raise KeyboardInterrupt

    # With the default epsilon, a gradient that is zero but for rounding moves its weight by the full rate.
    monkeypatch.setattr(torch.optim, "AdamW", partial(torch.optim.AdamW, eps=1e-2))
    run = partial(main, budget="300MiB", steps=4, save_every=2, batch_size=4, learning_rate=0.01)
    with monkeypatch.context() as patch:
        patch.setitem(main.func.__globals__, "print", ctrl_c_after_step_three)
        with pytest.raises(KeyboardInterrupt):
            run(folder / "planned")
    run(folder / "planned")
    monkeypatch.setattr("nntorch.TrainStep", PlainStep)
    run(folder / "plain")
    run(folder / "shorter", steps=3)
    planned, plain, shorter = (load(folder / name).state_dict() for name in ("planned", "plain", "shorter"))
    torch.testing.assert_close(planned, plain, rtol=1e-4, atol=1e-4)
    assert not all(torch.allclose(plain[key], shorter[key], rtol=1e-4, atol=1e-4) for key in plain)


def test_resnet(tmp_path, monkeypatch):
    torch.manual_seed(0)
    for number in range(8):
        (folder := tmp_path / "images" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        save_image(torch.rand(3, 20, 30), folder / f"{number}.png")
    small = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 48, 48)})
    timm.models.save_for_hf(small, tmp_path / "base", safe_serialization=True)
    main = partial(example("finetune_resnet.py"), tmp_path / "images", pretrained=f"local-dir:{tmp_path / 'base'}")

    def load(folder):
        model = timm.create_model(f"local-dir:{folder}", pretrained=True)
        assert model.pretrained_cfg["label_names"] == ["cat", "dog"]
        return model

    assert_resumes_to_plain_pytorchs_result(main, load, tmp_path, monkeypatch)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora(tmp_path, monkeypatch):
    torch.manual_seed(0)
    (tmp_path / "text").write_text("Every tensor has its place. " * 4)
    config = transformers.GPT2Config(vocab_size=384, n_embd=16, n_layer=1, n_head=2, tokenizer_class="ByT5Tokenizer")
    for part in (transformers.GPT2LMHeadModel(config), transformers.ByT5Tokenizer()):
        part.save_pretrained(tmp_path / "base")
    main = partial(example("finetune_lora.py"), tmp_path / "text", pretrained=str(tmp_path / "base"), length=8)
    assert_resumes_to_plain_pytorchs_result(main, peft.AutoPeftModelForCausalLM.from_pretrained, tmp_path, monkeypatch)
