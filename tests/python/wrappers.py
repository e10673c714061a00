"""Wrapper subclasses as quantisation libraries write them. They run no op."""

import torch


class Opaque(torch.Tensor):
    """It does not say what it is made of."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        raise NotImplementedError(op)


class Quantised(Opaque):
    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return Quantised(parts["codes"], parts["scale"])
