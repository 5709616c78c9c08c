"""Stock architectures at small sizes, with random weights and data. As with the workloads, `model(*batch)` is the loss.

Only sizes are changed from each library's defaults, except where a setting is spelled out beside the model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workloads import SMALL, WithCrossEntropy, Workload, on_text, transformer

_CLASSES, _WORDS = 10, 120


class _FirstOutput(nn.Module):
    """For models that return more than logits: auxiliary heads, hidden state or a dict."""

    def __init__(self, net: nn.Module, key: int | str = 0) -> None:
        super().__init__()
        self.net, self.key = net, key

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.net(inputs)
        return output if isinstance(output, Tensor) else output[self.key]


class _Segmenter(_FirstOutput):
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs).movedim(1, -1)


class _Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(_WORDS, 32), nn.Linear(32, _WORDS)
        self.core = nn.Transformer(32, 4, 2, 2, 64, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        source, target = self.embed(tokens.flip(1)), self.embed(tokens)
        return self.head(self.core(source, target, tgt_mask=mask, src_key_padding_mask=tokens.flip(1) == 0))


def _classifier(net: nn.Module, *shape: int) -> Workload:
    return WithCrossEntropy(_FirstOutput(net)), (torch.randn(shape), torch.randint(_CLASSES, shape[:1]))


def _torchvision(name: str, shape: tuple[int, ...] = (4, 3, 64, 64), **options: Any) -> Workload:
    from torchvision.models import get_model

    return _classifier(get_model(name, num_classes=_CLASSES, **options), *shape)


def _segmenter(name: str) -> Workload:
    from torchvision.models import get_model

    net = _Segmenter(get_model(name, num_classes=_CLASSES, weights_backbone=None), "out")
    return WithCrossEntropy(net), (torch.randn(4, 3, 64, 64), torch.randint(_CLASSES, (4, 64, 64)))


def _timm(name: str, side: int = 64, **options: Any) -> Workload:
    import timm

    return _classifier(timm.create_model(name, num_classes=_CLASSES, **options), 4, 3, side, side)


def _recurrent(kind: Callable[..., nn.Module], **options: Any) -> Workload:
    core = kind(16, 16, num_layers=2, batch_first=True, dropout=0.1, **options)
    width = 32 if options.get("bidirectional") else options.get("proj_size", 16)
    return _tagger(nn.Sequential(nn.Embedding(_WORDS, 16), _FirstOutput(core), nn.Linear(width, _WORDS)))


def _tagger(net: nn.Module) -> Workload:
    return WithCrossEntropy(net), (_tokens(), _tokens())


def _tokens(length: int = 12) -> Tensor:
    return torch.randint(4, _WORDS, (3, length))


_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_TEXT = {**_SIZES, "vocab_size": _WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_STACKS = {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 64))
}
_SPEECH = {"conv_dim": (16, 16), "conv_kernel": (10, 3), "conv_stride": (5, 2), "num_conv_pos_embeddings": 16}
#: Both draw from Python's side at every step, and the model as it comes is in the sweep too.
_NO_SKIPPING = {"layerdrop": 0.0, "apply_spec_augment": False}


def _text(head: str, kind: str, **config: Any) -> Workload:
    tokens = _tokens()
    mask = torch.arange(12).lt(torch.tensor([[12], [9], [7]])).long()
    labels = {"SequenceClassification": torch.tensor([0, 1, 1]), "Seq2SeqLM": _tokens(7)}.get(head, tokens.clone())
    return on_text(transformer(head, kind, **_TEXT | config), input_ids=tokens, attention_mask=mask, labels=labels)


def _image(kind: str, **config: Any) -> Workload:
    net = transformer("ImageClassification", kind, num_labels=_CLASSES, **config)
    return on_text(net, pixel_values=torch.randn(4, 3, 32, 32), labels=torch.randint(_CLASSES, (4,)))


def _speech(kind: str, **config: Any) -> Workload:
    net = transformer("AudioClassification", kind, **_SIZES, **_SPEECH, **config)
    return on_text(net, input_values=torch.randn(3, 800), labels=torch.tensor([0, 1, 1]))


def _whisper() -> Workload:
    sizes = {"d_model": 32, "num_mel_bins": 16, "max_source_positions": 20, "decoder_start_token_id": 1}
    net = transformer("SpeechSeq2Seq", "whisper", **_TEXT, **_STACKS, **sizes)
    return on_text(net, input_features=torch.randn(3, 16, 40), labels=_tokens(7))


def _spectrogram() -> Workload:
    net = transformer("AudioClassification", "audio-spectrogram-transformer", **_SIZES, max_length=46, num_mel_bins=26)
    return on_text(net, input_values=torch.randn(3, 46, 26), labels=torch.tensor([0, 1, 1]))


def _adapted(head: str, kind: str, config: dict[str, Any], **options: Any) -> Workload:
    import peft

    model, batch = _text(head, kind, **config)
    lora = peft.LoraConfig(r=4, lora_dropout=0.1, init_lora_weights=False, **options)
    model.net = peft.get_peft_model(model.net, lora)
    return model, batch


_causal, _masked = partial(_text, "CausalLM"), partial(_text, "MaskedLM")
_sorting, _translating = partial(_text, "SequenceClassification"), partial(_text, "Seq2SeqLM")
_T5 = {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 0}
_PATCHES = {**_SIZES, "image_size": 32, "patch_size": 8}
_SHALLOW = {"img_size": 64, "depth": 2}

ARCHITECTURES: dict[str, Callable[[], Workload]] = {
    "torch:Transformer": lambda: _tagger(_Translator()),
    "torch:GRU": partial(_recurrent, nn.GRU, bidirectional=True),
    "torch:LSTM": partial(_recurrent, nn.LSTM, bidirectional=True),
    "torch:RNN": partial(_recurrent, nn.RNN),
    **{
        f"torchvision:{name}": partial(_torchvision, name)
        for name in (
            *("alexnet", "resnet18", "resnext50_32x4d", "squeezenet1_1", "densenet121", "shufflenet_v2_x0_5"),
            *("mobilenet_v2", "mobilenet_v3_small", "mnasnet0_5", "efficientnet_b0", "regnet_y_400mf"),
            *("convnext_tiny", "swin_t"),
        )
    },
    "torchvision:googlenet": partial(_torchvision, "googlenet", init_weights=False),
    "torchvision:r3d_18": partial(_torchvision, "r3d_18", (4, 3, 4, 32, 32)),
    "torchvision:lraspp": partial(_segmenter, "lraspp_mobilenet_v3_large"),
    "torchvision:deeplabv3": partial(_segmenter, "deeplabv3_mobilenet_v3_large"),
    **{
        f"timm:{name}": partial(_timm, name)
        for name in (
            *("resnest14d", "skresnet18", "ghostnet_050", "lcnet_035", "repvgg_a0", "test_nfnet", "convnextv2_atto"),
            *("edgenext_xx_small", "mobilevit_xxs", "pvt_v2_b0", "poolformer_s12", "dla34"),
        )
    },
    **{
        f"timm:{name}": partial(_timm, name, **_SHALLOW)
        for name in ("vit_tiny_patch16_224", "cait_xxs24_224", "xcit_nano_12_p16_224", "eva02_tiny_patch14_224")
    },
    "timm:mixer_s16_224": partial(_timm, "mixer_s16_224", img_size=64),
    "timm:gmlp_ti16_224": partial(_timm, "gmlp_ti16_224", img_size=64),
    **{f"hf:{kind}": partial(_masked, kind) for kind in ("bert", "roberta", "albert", "electra", "mpnet", "roformer")},
    "hf:modernbert": partial(_masked, "modernbert", cls_token_id=1, sep_token_id=2),
    "hf:deberta-v2": partial(_sorting, "deberta-v2", pooler_hidden_size=32, relative_attention=True),
    "hf:distilbert": partial(_sorting, "distilbert", hidden_dim=64),
    "hf:convbert": partial(_sorting, "convbert", embedding_size=32),
    **{f"hf:{kind}": partial(_causal, kind) for kind in ("gpt2", "gpt_neox", "bloom", "falcon", "phi", "gpt_bigcode")},
    "hf:gptj": partial(_causal, "gptj", rotary_dim=4),
    "hf:opt": partial(_causal, "opt", ffn_dim=64, word_embed_proj_dim=32),
    **{
        f"hf:{kind}": partial(_causal, kind, **_GROUPED)
        for kind in ("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "olmo2")
    },
    "hf:mixtral": partial(_causal, "mixtral", **_GROUPED, num_local_experts=4),
    "hf:mamba": partial(_causal, "mamba", state_size=4),
    "hf:t5": partial(_translating, "t5", **_T5),
    **{f"hf:{kind}": partial(_translating, kind, **_STACKS) for kind in ("bart", "mbart", "pegasus")},
    "hf:marian": partial(_translating, "marian", **_STACKS, decoder_vocab_size=_WORDS, decoder_start_token_id=0),
    **{f"hf:{kind}": partial(_image, kind, **_PATCHES) for kind in ("vit", "beit", "dinov2")},
    "hf:segformer": partial(_image, "segformer", depths=[1, 1, 1, 1], sr_ratios=[4, 2, 1, 1]),
    "hf:whisper": _whisper,
    "hf:audio-spectrogram-transformer": _spectrogram,
    **{f"hf:{kind}": partial(_speech, kind, **_NO_SKIPPING) for kind in ("wav2vec2", "hubert", "wavlm")},
    "hf:wav2vec2-specaugment": partial(_speech, "wav2vec2"),
    "peft:llama-lora": SMALL["small-llama-lora"],
    "peft:bert-lora": partial(_adapted, "SequenceClassification", "bert", {}, target_modules=["query", "value"]),
    "peft:t5-dora": partial(_adapted, "Seq2SeqLM", "t5", _T5, target_modules=["q", "v"], use_dora=True),
}
