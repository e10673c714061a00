"""Compile an exported program to an AOTInductor package that the server can load."""

import json
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch.export import ExportedProgram


def compile_package(program: ExportedProgram, path: Path, values: list[dict[str, Any]]) -> None:
    """`values` has an entry for each input, with its "min" and "max" if it holds integers."""
    limits = [shape | value for shape, value in zip(input_limits(program), values, strict=True)]
    # C++ cannot unpickle a parameter that has attributes, as those from Hugging Face do.
    for name, weight in list(program.named_parameters()):
        program.state_dict[name] = torch.nn.Parameter(weight.detach(), requires_grad=False)
    torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(path),
        inductor_configs={
            # Weights inside the compiled code would be where tms cannot pause them.
            "aot_inductor.package_constants_in_so": False,
            "aot_inductor.package_constants_on_disk_format": "pickle_weights",
            "aot_inductor.metadata": {"limits": json.dumps(limits)},
        },
    )


def input_limits(program: ExportedProgram) -> list[dict[str, Any]]:
    """The dtypes and shapes that the program was exported for."""
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    limits = []
    for name in program.graph_signature.user_inputs:
        example = examples[name]
        if not example.is_contiguous():
            raise ValueError(
                f"The server's inputs are contiguous; export with a contiguous {name}."
            )
        ranges = [size_range(program, size) for size in example.shape]
        limits.append(
            {
                "dtype": str(example.dtype).removeprefix("torch."),
                "min_shape": [least for least, _ in ranges],
                "max_shape": [most for _, most in ranges],
                "size_names": [str(size) for size in example.shape],
            }
        )
    return limits


def size_range(program: ExportedProgram, size: int | torch.SymInt) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if not size.node.expr.is_Symbol:
        raise ValueError(f"The server cannot check the derived size {size}; give it its own Dim.")
    bounds = program.range_constraints[size.node.expr]
    return int(bounds.lower), int(min(bounds.upper, 2**63 - 1))
