"""Export real models to a folder for the server. Each takes a batch of token ids."""

import argparse
import json
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from package import compile_package
from torch.export import Dim

MODELS = {
    "embed": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "rerank": ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification"),
    "sentiment": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
    "next-token": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
}
MAX_BATCH, MAX_LENGTH = 32, 512


class Served(torch.nn.Module):
    """One row for each sequence: a mean embedding, logits, or the likeliest next token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> Any:
        output = self.model(tokens)
        if "logits" not in output:
            return output.last_hidden_state.mean(1)
        return output.logits[:, -1].argmax(-1) if output.logits.dim() == 3 else output.logits


def export(model: Any, path: Path) -> None:
    """Makes a .pt2 or a .pt. Either fixes its device, so it is made on the one that will serve."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    served = Served(model).to(device).eval()
    example = torch.zeros(2, 7, dtype=torch.int64, device=device)
    # A token that is out of range would end the CUDA context, or abort compiled CPU code.
    tokens = {"min": 0, "max": model.config.vocab_size - 1}
    with torch.no_grad(), warnings.catch_warnings(), TemporaryDirectory(dir=path.parent) as scratch:
        warnings.simplefilter("ignore")
        partial = Path(scratch, path.name)
        if path.suffix == ".pt2":
            sizes = Dim("batch", min=1, max=MAX_BATCH), Dim("length", min=1, max=MAX_LENGTH)
            program = torch.export.export(served, (example,), dynamic_shapes=[sizes])
            compile_package(program, partial, [tokens])
        else:
            limits = {"dtype": "int64", "max_shape": [MAX_BATCH, MAX_LENGTH], **tokens}
            traced = torch.jit.trace(served, example)
            traced.save(partial, _extra_files={"limits.json": json.dumps([limits])})
        partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--torchscript", action="store_true", help="trace rather than compile")
    arguments = parser.parse_args()
    if arguments.torchscript and not hasattr(torch.jit, "trace"):
        sys.exit(f"torch {torch.__version__} cannot make TorchScript; export with torch 2.11.")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, (source, kind) in MODELS.items():
        package, script = arguments.folder / f"{name}.pt2", arguments.folder / f"{name}.pt"
        if not package.exists() and not script.exists():
            path = script if arguments.torchscript else package
            export(
                getattr(transformers, kind).from_pretrained(source, attn_implementation="eager"),
                path,
            )
            print(path)


if __name__ == "__main__":
    main()
