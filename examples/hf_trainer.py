"""The transformers Trainer with one line changed. A small GPT-2 learns to count.

python examples/hf_trainer.py
"""

import tempfile
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import nntorch

WORDS, LENGTH = 64, 16


def counting(count: int) -> list[dict[str, torch.Tensor]]:
    rows = (torch.randint(WORDS, (count, 1)) + torch.arange(LENGTH)) % WORDS
    return [{"input_ids": row, "labels": row} for row in rows]


def main(planned: bool = True, steps: int = 60) -> dict[str, Any]:
    set_seed(0)
    config = GPT2Config(vocab_size=WORDS, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    if planned:
        model = nntorch.compile(model, budget="256MiB")  # The one line.

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            learning_rate=3e-3,
            gradient_accumulation_steps=2,
            logging_steps=20,
            use_cpu=True,
            report_to=[],
        )
        trainer = Trainer(model, arguments, train_dataset=counting(500), eval_dataset=counting(20))
        trainer.train()
        return {**trainer.evaluate(), "plan": getattr(model, "plan", None)}


if __name__ == "__main__":
    results = main()
    print(f"validation loss {results['eval_loss']:.3f}, peak {results['plan'].peak_bytes / 2**20:.0f} MiB")
