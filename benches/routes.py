"""Records which experts a real router chooses, for `experts.py --routes`. It needs no GPU."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "Explain in detail how a computer's virtual memory works."
TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="where to save the choices, by token and layer")
    path = parser.parse_args().file
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = AutoTokenizer.from_pretrained(NAME).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    choices = []

    def note(_: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        choices.append(arguments[1][-1].clone())

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(note)
    model.generate(**prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
    torch.save(torch.stack(choices).view(TOKENS, model.config.num_hidden_layers, -1), path)


if __name__ == "__main__":
    main()
