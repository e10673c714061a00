"""vLLM's CUDA platform, adapted to the fake CUDA. vLLM loads it as a plugin in each process."""

import os
import sys
from typing import Any

import host_kernels
import torch

host_kernels.install()
# vLLM's compiled kernels never run here, and they name driver functions that the fake lacks.
sys.setdlopenflags(os.RTLD_LAZY)

from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402


def register() -> str:
    return f"{__name__}.Platform"


class Platform(NonNvmlCudaPlatform):
    dist_backend = "gloo"

    @classmethod
    def get_accelerator_view_from_cpu_tensor(cls, cpu_tensor: torch.Tensor) -> torch.Tensor:
        return host_kernels.alias(cpu_tensor, "cuda:0")

    @classmethod
    def get_attn_backend_cls(cls, *_args: Any, **_kwargs: Any) -> str:
        """Triton's interpreter is too slow for attention, and cannot launch the top-k kernel."""
        from vllm.v1.attention.backends import triton_attn
        from vllm.v1.sample.ops import topk_topp_sampler

        triton_attn.unified_attention = host_kernels.kernel(attend)
        triton_attn.triton_reshape_and_cache_flash = host_kernels.kernel(store)
        topk_topp_sampler.HAS_TRITON = False
        return f"{triton_attn.__name__}.TritonAttentionBackend"


def store(
    keys: torch.Tensor,
    values: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    *_scaling: object,
) -> None:
    """Writes each token's key and value to its slot. A negative slot marks padding."""
    tokens, block_size = (slots >= 0).nonzero().flatten(), key_cache.shape[1]
    places = slots[tokens] // block_size, slots[tokens] % block_size
    key_cache[places], value_cache[places] = keys[tokens], values[tokens]


def attend(
    *,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float,
    **_unused: object,
) -> None:
    """Computes each request's causal attention over its blocks of the cache."""
    starts, block_size = cu_seqlens_q.tolist(), k.shape[1]
    for request, length in enumerate(seqused_k.tolist()):
        tokens, positions = slice(*starts[request : request + 2]), torch.arange(length)
        places = block_table[request, positions // block_size], positions % block_size
        count = len(q[tokens])
        is_visible = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        heads = (tensor.transpose(0, 1) for tensor in (q[tokens], k[places], v[places]))
        out[tokens] = torch.nn.functional.scaled_dot_product_attention(
            *heads, is_visible, scale=softmax_scale, enable_gqa=True
        ).transpose(0, 1)
