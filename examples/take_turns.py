"""Two programs that know nothing of each other take turns in room for one of their models.

Start `take_turns.py writer` and `take_turns.py critic` side by side, and watch with `tms ps`.
"""

import argparse
import time
from collections.abc import Callable

import torch
from transformers import pipeline

import tms

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


def writer() -> tuple[torch.nn.Module, Callable[[], str]]:
    write = pipeline("text-generation", "distilbert/distilgpt2", device=DEVICE)
    options = {"max_new_tokens": 6, "do_sample": False}
    return write.model, lambda: write("The film was", **options)[0]["generated_text"]


def critic() -> tuple[torch.nn.Module, Callable[[], str]]:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    judge = pipeline("text-classification", name, device=DEVICE)
    return judge.model, lambda: judge("The film was a delight.")[0]["label"]


def main() -> None:
    programs = {"writer": writer, "critic": critic}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=programs)
    parser.add_argument("--group", default="take-turns")
    parser.add_argument("--turns", type=int, default=100, help="how many answers to give")
    options = parser.parse_args()

    model, answer = programs[options.program]()
    tms.adopt(model, options.program)
    tms.pause(options.program)

    with tms.Residency(400e6, device=DEVICE, shared=options.group) as residency:
        for _ in range(options.turns):
            with residency.use(options.program):
                evictions = residency.stats()["evictions"]
                print(f"{answer()!r}, after {evictions} evictions", flush=True)
            time.sleep(0.3)


if __name__ == "__main__":
    main()
