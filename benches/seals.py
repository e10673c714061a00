"""What sealing paused tensors costs: a pause of many tensors, and a model that stays resident."""

import time
from collections.abc import Callable
from statistics import median

import torch

import first_token
import shapes
import tms


def milliseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def unchanged_pause(tag: str) -> float:
    times = []
    for _ in range(21):
        times.append(milliseconds(lambda: tms.pause(tag)))
        tms.resume(tag)
    return median(times[1:])


def pause_of_tensors() -> float:
    with tms.region("tensors", backup="host", retain=True):
        tensors = shapes.allocate("moe")
    shapes.fill(tensors)
    return unchanged_pause("tensors")


def pause_of_modules() -> float:
    """A pause also looks through an adopted module, for tensors that have left its tag."""
    options = {"bias": False, "device": "cuda", "dtype": torch.bfloat16}
    layers = (torch.nn.Linear(width, rows, **options) for rows, width in shapes.SHAPES["moe"])  # type: ignore[arg-type]
    tms.adopt(model := torch.nn.ModuleList(layers), "modules", backup="host", retain=True)
    shapes.fill(list(model.parameters()))
    return unchanged_pause("modules")


def decode_ratio() -> float:
    """Neighbouring steps are compared, because the host's speed drifts."""
    with tms.region("model", backup="host", retain=True):
        model = first_token.llama()
    with tms.region("other", backup="host", retain=True):
        _other = torch.ones(1 << 20, device="cuda")
    cache, token = model(first_token.prompt(128)).past_key_values, first_token.prompt(1)

    def step(switch: Callable[[str], object]) -> float:
        switch("other")
        for _ in range(2):
            elapsed = milliseconds(lambda: model(token, past_key_values=cache))
            # Attention kernels are planned anew for each length.
            cache.crop(-1)
        return elapsed

    return median(step(tms.pause) / step(tms.resume) for _ in range(100))


@torch.no_grad()
def main() -> None:
    print(torch.cuda.get_device_name())
    print(f"An unchanged pause of 4,608 tensors: {pause_of_tensors():.2f} ms")
    print(f"The same, as the weights of 4,608 adopted modules: {pause_of_modules():.2f} ms")
    print(f"A decode step with another tag paused, over one without: {decode_ratio():.3f}")


if __name__ == "__main__":
    main()
