"""Real architectures, small and built from configs, each with a call that exercises all of it."""

import torch

WORDS = 96


def decoder(**options):
    """A Llama, whose rotary table is a buffer that `state_dict` omits."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    defaults = {"num_attention_heads": 4, "vocab_size": WORDS, "initializer_range": 0.2, **sizes}
    return LlamaForCausalLM(LlamaConfig(**defaults | options)).eval()


def experts():
    """A mixture of experts, whose loader fuses the checkpoint's tensors."""
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return MixtralForCausalLM(MixtralConfig(vocab_size=WORDS, **sizes, **heads)).eval()


def encoder_decoder():
    """A T5, whose embedding is tied to three other weights."""
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(d_model=64, d_ff=128, num_layers=2, num_heads=2, vocab_size=WORDS)
    return T5ForConditionalGeneration(config).eval()


def convolutional():
    """A ResNet in channels-last layout, with running statistics as buffers."""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model = ResNetForImageClassification(config)
    model(torch.randn(2, 3, 32, 32))
    return model.eval().to(memory_format=torch.channels_last)


def with_lora(base=None):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(base or decoder(), config).eval()


def diffusion(width=32):
    """A pipeline that is no module, and that holds two models and a scheduler."""
    from diffusers import DDIMScheduler, LDMPipeline, UNet2DModel, VQModel

    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(width, width),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    pipeline = LDMPipeline(VQModel(block_out_channels=(32,)).eval(), unet.eval(), DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


ALL = decoder, encoder_decoder, convolutional, with_lora, diffusion


@torch.no_grad()
def answer(model):
    """The same for the same weights, and on the CPU."""
    seeded = torch.Generator().manual_seed(0)
    if not isinstance(model, torch.nn.Module):
        return torch.as_tensor(model(generator=seeded, num_inference_steps=2, output_type="np")[0])
    if model.main_input_name == "pixel_values":
        return model(torch.randn(2, 3, 32, 32, generator=seeded).to(model.device)).logits.cpu()
    ids = torch.randint(WORDS, (2, 24), generator=seeded).to(model.device)
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **extra).logits.cpu()
