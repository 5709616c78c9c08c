"""The models that nntorch is measured and checked on, with random weights and data.

`build(name)` gives `(model, batch)`, and `model(*batch)` is the loss. FULL holds the sizes for figures of memory and
speed, and OTHERS further models and batch sizes to time. SMALL holds sizes at which comparing every number with plain
PyTorch is quick.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

Workload = tuple[nn.Module, tuple[Tensor, ...]]


class WithCrossEntropy(nn.Module):
    """The loss of `net`, whose logits are on the last axis."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        logits = self.net(inputs)
        return nn.functional.cross_entropy(logits.flatten(end_dim=-2), labels.flatten())


class ByKeyword(nn.Module):
    """The loss of a transformers model, which wants its inputs by name."""

    def __init__(self, net: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.net = net
        self.names = names

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(self.names, tensors, strict=True))
        return self.net(**inputs).loss


class LstmLanguageModel(nn.Module):
    """Two LSTM layers between an embedding and a head that share their weight."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, vocabulary)
        self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> Tensor:
        hidden, _ = self.lstm(self.embed(tokens))
        return self.head(hidden)


def _dense(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return layers[:-1]


def _on_images(net: nn.Module, shape: tuple[int, int, int, int], classes: int) -> Workload:
    return WithCrossEntropy(net), (torch.randn(shape), torch.randint(classes, shape[:1]))


def on_text(net: nn.Module, **inputs: Tensor) -> Workload:
    return ByKeyword(net, tuple(inputs)), tuple(inputs.values())


def transformer(head: str, kind: str, **config: Any) -> Any:
    import transformers

    return getattr(transformers, f"AutoModelFor{head}").from_config(transformers.AutoConfig.for_model(kind, **config))


def mlp() -> Workload:
    return _on_images(nn.Sequential(*_dense(28 * 28, 128, 128, 10)), (32, 1, 28, 28), classes=10)


def lenet() -> Workload:
    net = nn.Sequential()
    for channels, filters, padding in ((1, 6, 2), (6, 16, 0)):
        net.extend([nn.Conv2d(channels, filters, kernel_size=5, padding=padding), nn.ReLU(), nn.MaxPool2d(2)])
    return _on_images(net.extend(_dense(16 * 5 * 5, 120, 84, 10)), (32, 1, 28, 28), classes=10)


def imagenet(name: str, *, batch: int, side: int) -> Workload:
    from torchvision.models import get_model

    return _on_images(get_model(name), (batch, 3, side, side), classes=1000)


def from_timm(name: str, *, batch: int, side: int) -> Workload:
    import timm

    return _on_images(timm.create_model(name), (batch, 3, side, side), classes=1000)


def lstm(*, vocabulary: int, width: int, batch: int, length: int) -> Workload:
    tokens, labels = torch.randint(vocabulary, (2, batch, length))
    return WithCrossEntropy(LstmLanguageModel(vocabulary, width)), (tokens, labels)


def decoder(kind: str, *, batch: int, length: int, **config: Any) -> Workload:
    net = transformer("CausalLM", kind, use_cache=False, **config)
    tokens = torch.randint(net.config.vocab_size, (batch, length))
    return on_text(net, input_ids=tokens, labels=tokens.clone())


def encoder(kind: str, *, batch: int, length: int, **config: Any) -> Workload:
    """Two-way classification of sequences that are padded by up to half their length."""
    net = transformer("SequenceClassification", kind, **config)
    tokens = torch.randint(3, net.config.vocab_size, (batch, length))  # The lowest ids are special tokens.
    lengths = torch.randint(length // 2, length, (batch, 1))
    mask = torch.arange(length).lt(lengths).long()
    return on_text(net, input_ids=tokens, attention_mask=mask, labels=torch.randint(2, (batch,)))


def translator(kind: str, *, batch: int, source: int, target: int, **config: Any) -> Workload:
    net = transformer("Seq2SeqLM", kind, **config)
    inputs, labels = (torch.randint(3, net.config.vocab_size, (batch, length)) for length in (source, target))
    return on_text(net, input_ids=inputs, labels=labels)


def small_bart() -> Workload:
    config = {"vocab_size": 300, "d_model": 32}
    for stack in ("encoder", "decoder"):
        config |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 64}
    return translator("bart", batch=3, source=12, target=7, **config)


_NARROW: dict[str, Any] = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_size": 32,
    "intermediate_size": 64,
    "vocab_size": 300,
}


def small_llama() -> Workload:
    return decoder("llama", batch=3, length=16, num_key_value_heads=2, **_NARROW)


def small_llama_with_lora() -> Workload:
    import peft

    model, batch = small_llama()
    model.net = peft.get_peft_model(model.net, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    return model, batch


FULL: dict[str, Callable[[], Workload]] = {
    "mlp": mlp,
    "lenet": lenet,
    "resnet18": partial(imagenet, "resnet18", batch=32, side=224),
    "mobilenet_v2": partial(imagenet, "mobilenet_v2", batch=32, side=224),
    "lstm": partial(lstm, vocabulary=10_000, width=256, batch=32, length=64),
    "distilbert": partial(encoder, "distilbert", batch=16, length=128),
    "gpt2": partial(decoder, "gpt2", batch=4, length=256),
}

_LLAMA = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "num_attention_heads": 8}
OTHERS: dict[str, Callable[[], Workload]] = {
    "resnet50": partial(from_timm, "resnet50", batch=8, side=160),
    "convnext_nano": partial(from_timm, "convnext_nano", batch=8, side=160),
    "efficientnet_b0": partial(from_timm, "efficientnet_b0", batch=16, side=160),
    "regnety_008": partial(from_timm, "regnety_008", batch=16, side=160),
    "vit_small": partial(from_timm, "vit_small_patch16_224", batch=4, side=224),
    "swin_tiny": partial(from_timm, "swin_tiny_patch4_window7_224", batch=4, side=224),
    "llama": partial(decoder, "llama", batch=2, length=384, **_LLAMA),
    "t5": partial(translator, "t5", batch=4, source=96, target=48, decoder_start_token_id=0, use_cache=False),
    "resnet18-batch2": partial(imagenet, "resnet18", batch=2, side=224),
    "distilbert-batch1": partial(encoder, "distilbert", batch=1, length=128),
}

SMALL: dict[str, Callable[[], Workload]] = {
    "small-lenet": lenet,
    "small-resnet18": partial(imagenet, "resnet18", batch=8, side=64),
    "small-mobilenet_v2": partial(imagenet, "mobilenet_v2", batch=8, side=64),
    "small-densenet121": partial(imagenet, "densenet121", batch=4, side=64),
    "small-lstm": partial(lstm, vocabulary=200, width=32, batch=4, length=10),
    "small-gpt2": partial(decoder, "gpt2", batch=3, length=16, vocab_size=300, n_embd=32, n_layer=2, n_head=4),
    "small-bert": partial(encoder, "bert", batch=4, length=16, **_NARROW),
    "small-llama": small_llama,
    "small-llama-lora": small_llama_with_lora,
    "small-bart": small_bart,
}


def build(name: str) -> Workload:
    """The same weights and batch on every call, with the model in train mode."""
    make = (FULL | OTHERS | SMALL)[name]
    torch.manual_seed(0)
    model, batch = make()
    model.train()
    return model, batch
