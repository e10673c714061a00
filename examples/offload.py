"""Generate with a hub model in a fraction of the memory that its weights take."""

import argparse
import sys
import time
from typing import Any

import torch
import transformers

import tms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transformers.logging.disable_progress_bar()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompt = tokenizer("The three primary colours are", return_tensors="pt").to(device)
    whole = sum(weight.nbytes for weight in model.parameters())

    handle, texts = tms.offload(model, whole / 3), set()
    print(f"{name} has {whole / 1e6:.0f} MB of weights, and runs on {device}")
    for budget in whole / 3, whole * 0.85, whole * 1.2:
        handle.resize(budget)
        start = time.perf_counter()
        tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
        seconds, stats = time.perf_counter() - start, handle.stats()
        places = "resident", "packed", "streamed"
        split = ", ".join(f"{stats[f'{place}_bytes'] / 1e6:.0f} {place}" for place in places)
        print(f"in {budget / 1e6:.0f} MB ({split}): {seconds:.1f} s")
        texts.add(tokenizer.decode(tokens[0]))
    print(*map(repr, texts))
    if len(texts) > 1:
        sys.exit("The texts differ.")


if __name__ == "__main__":
    main()
