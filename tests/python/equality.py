"""Comparing a model with the one that its own library gives."""

import torch

from tensors import same


def modules_of(model):
    parts = {"": model} if isinstance(model, torch.nn.Module) else model.components
    return {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}


def tensors_of(module):
    parameters = module.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(module.named_buffers(remove_duplicate=False))}


def description(module):
    """All but the values: each tensor's kind and layout, its ties, and the settings."""
    first_names = {}
    tensors = {
        name: (
            (type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad),
            first_names.setdefault(id(tensor), name),
        )
        for name, tensor in tensors_of(module).items()
    }
    parts = [(name, type(part).__name__, part.training) for name, part in module.named_modules()]
    configs = (getattr(module, name, None) for name in ("config", "generation_config"))
    settings = [
        dict(config.to_dict() if hasattr(config, "to_dict") else config)
        for config in configs
        if config
    ]
    for config in settings:
        # These say where a model came from.
        for name in [name for name in config if name.startswith("_")]:
            del config[name]
    return tensors, parts, settings


def assert_same_values(found, expected):
    """For two models that need not have the same settings."""
    assert modules_of(found).keys() == modules_of(expected).keys()
    for part, reference in modules_of(expected).items():
        own, wanted = tensors_of(modules_of(found)[part]), tensors_of(reference)
        assert own.keys() == wanted.keys()
        for name, tensor in wanted.items():
            assert (own[name].dtype, own[name].shape) == (tensor.dtype, tensor.shape), name
            assert same(*(side.detach().cpu().reshape(-1) for side in (own[name], tensor))), name


def assert_equal_models(found, expected):
    assert type(found) is type(expected)
    assert_same_values(found, expected)
    for part, reference in modules_of(expected).items():
        assert description(modules_of(found)[part]) == description(reference)
