"""Time and memory of `nntorch plan` on two large models, each in a new process.

python -m benchmarks.planning
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nntorch import LayerNode, Network

LLAMA_7B = {
    "model_type": "llama",
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}


def five_thousand_nodes() -> Network:
    """Residual blocks of four nodes each."""
    nodes = [LayerNode("input", name="sum0", input_shape=(256,))]
    for block in range(1, 1251):
        nodes += [
            LayerNode("layer_normalization", name=f"norm{block}", axis=1),
            LayerNode("fully_connected", name=f"fc{block}", unit=256),
            LayerNode("activation", name=f"relu{block}", activation="relu"),
            LayerNode("addition", name=f"sum{block}", input_layers=[f"sum{block - 1}", f"relu{block}"]),
        ]
    return Network([*nodes, LayerNode("mse")])


def measure(name: str, *arguments: str) -> None:
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "nntorch", "plan", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    outcome = f"{time.perf_counter() - began:5.1f} s, {usage.ru_maxrss / 1024:,.0f} MiB" if status == 0 else "failed"
    print(f"{name:28} {outcome}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_7B))
        measure("Llama 7B, 1 x 2,048 tokens", f"hf:{folder}", "--batch-size=1", "--input=2048")
    measure("Network of 5,000 nodes", f"{__file__}:five_thousand_nodes", "--batch-size=32")


if __name__ == "__main__":
    main()
