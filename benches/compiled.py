"""Llama-3-8B's layers, compiled one by one with `fullgraph=True`, in a third of their size."""

import sys
import warnings
from statistics import median

import torch
from transformers import AutoModel, LlamaConfig

import tms
from sampling import SAMPLES, timed

LAYERS, TOKENS = 16, 16384


@torch.no_grad()
def main() -> None:
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "num_hidden_layers": LAYERS}
    config = LlamaConfig(vocab_size=1024, max_position_embeddings=TOKENS, **sizes)
    with torch.device("cuda"):
        model = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(1024, (1, TOKENS))
    for layer in model.layers:
        layer.compile(fullgraph=True)

    def run(name: str) -> torch.Tensor:
        for turn in range(8):
            with timed(name if turn >= 3 else "warm-up"):
                states: torch.Tensor = model(tokens, use_cache=False).last_hidden_state
        return states

    expected = run("resident")
    torch.compiler.reset()
    tms.offload(model, sum(weight.nbytes for weight in model.parameters()) // 3)
    with warnings.catch_warnings(record=True) as raised:
        if not torch.equal(run("offloaded"), expected):
            sys.exit("the results differ")
    resident, offloaded = median(SAMPLES["resident"]), median(SAMPLES["offloaded"])
    print(torch.cuda.get_device_name(), "warnings:", [str(each.message) for each in raised])
    print(f"resident {resident:.0f} ms, offloaded {offloaded:.0f} ms: {offloaded / resident:.2f}x")


if __name__ == "__main__":
    main()
