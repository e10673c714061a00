"""Compares `tms.from_pretrained` with transformers' own loader, for every architecture.

For each class in the auto mappings it builds a small model from the default config, saves it, loads
it both ways, pauses and resumes it, and has `tms.save` write it again. It is too slow for CI.
"""

import argparse
import collections
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import tms
from equality import assert_equal_models, assert_same_values

MOST_PARAMETERS = 60_000_000

# These fields set the sizes of most models.
DEPTH_FIELDS = """num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers
num_decoder_layers num_encoder_layers"""
SIZE_FIELDS = """intermediate_size moe_intermediate_size shared_intermediate_size ffn_dim d_ff
ffn_hidden_size encoder_ffn_dim decoder_ffn_dim expert_ffn_hidden_size vocab_size
shared_expert_intermediate_size vocab_size_per_layer_input"""
EXPERT_FIELDS = "num_experts num_local_experts n_routed_experts moe_num_experts"

DEPTHS = dict.fromkeys(DEPTH_FIELDS.split(), 2)
SIZES = dict.fromkeys(SIZE_FIELDS.split(), 128) | dict.fromkeys(EXPERT_FIELDS.split(), 8)
WIDTHS = dict.fromkeys(["hidden_size", "d_model", "n_embd"], 128)
HEADS = dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "num_heads"], 2)


def shrink(config, limits):
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PretrainedConfig):
            shrink(value, limits)
        elif type(value) is int and name in limits:
            setattr(config, name, min(value, limits[name]))
        elif type(value) is int and name.endswith("_token_id"):
            setattr(config, name, min(value, 1))
        elif isinstance(value, list) and name.endswith(("layer_types", "layers_block_type")):
            setattr(config, name, value[:2] if limits.keys() >= DEPTHS.keys() else value)
    return config


def small_models(cls):
    """Some configs tie their fields together, and then only a milder shrinking builds."""
    narrow = SIZES | WIDTHS | HEADS
    for limits in narrow | DEPTHS, SIZES | DEPTHS, narrow, DEPTHS, {}:
        try:
            config = shrink(cls.config_class(), limits)
            with torch.device("meta"):
                size = sum(weight.numel() for weight in cls(config).parameters())
            if size <= MOST_PARAMETERS:
                yield cls(config)
        except Exception:
            continue


def seeded(load, *arguments, **options):
    torch.manual_seed(0)
    return load(*arguments, **options)


def saved_and_loaded(cls, folder):
    """The library's own result, if it gives the same one twice."""
    for model in small_models(cls):
        try:
            model.save_pretrained(folder)
            reference = seeded(cls.from_pretrained, folder)
            assert_equal_models(seeded(cls.from_pretrained, folder), reference)
            return reference
        except Exception:
            continue
    return None


def compare(name):
    signal.alarm(300)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        try:
            cls = getattr(transformers, name)
            reference = saved_and_loaded(cls, f"{folder}/first")
        except Exception:
            reference = None
        if reference is None:
            return "not built"
        try:
            model = seeded(tms.from_pretrained, cls, f"{folder}/first", device="cpu", paused=True)
            tms.resume()
            tms.pause()
            tms.save(model, f"{folder}/ours")
            tms.resume()
            assert_equal_models(model, reference)
            reference.save_pretrained(f"{folder}/theirs")
            again = [seeded(cls.from_pretrained, f"{folder}/{side}") for side in ("ours", "theirs")]
            assert_same_values(*again)
        except Exception:
            traceback.print_exc(limit=-3)
            return "different"
    return "equal"


def in_a_child(name):
    reader, writer = multiprocessing.Pipe(duplex=False)
    if (child := os.fork()) == 0:
        writer.send(compare(name))
        os._exit(0)
    os.waitpid(child, 0)
    return reader.recv() if reader.poll() else "crashed"


def one_class_of_each_architecture():
    """A class with a head has more to load than its base model, so it is preferred."""
    mappings = [
        mapping for name, mapping in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")
    ]
    first = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_MAPPING_NAMES
    classes = {}
    for mapping in first[0], *(other for other in mappings if other not in first), first[1]:
        for kind, names in mapping.items():
            name = names if isinstance(names, str) else names[0]
            if not name.endswith("Config"):
                classes.setdefault(kind, name)
    return sorted(set(classes.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*", default=one_class_of_each_architecture())
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM.from_pretrained  # noqa: B018  Most imports then precede the forks.
    counts = collections.Counter()
    for name in parser.parse_args().classes:
        counts[outcome := in_a_child(name)] += 1
        print(f"{name}: {outcome}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    sys.exit(bool(counts["different"] or counts["crashed"]))


if __name__ == "__main__":
    main()
