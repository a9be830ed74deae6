"""Predicted multiply-adds and peak memory of a training step, against a real one in PyTorch on this CPU.

python -m benchmarks.training_on_cpu [MODEL ...]      # needs timm and transformers
"""

import sys
import warnings
from statistics import mean

import timm
import torch
import transformers

import costmodel
from tests.passes.training.real_step import real_step, trained_as

RANK = 8


def image_model(name, batch, side=224):
    return timm.create_model(name), (torch.randn(batch, 3, side, side),)


def text_model(kind, config, batch, length):
    return kind(config), (torch.randint(config.vocab_size, (batch, length)),)


def bert():
    sizes = {"num_hidden_layers": 6, "num_attention_heads": 4, "intermediate_size": 1024}
    config = transformers.BertConfig(vocab_size=4096, hidden_size=256, **sizes)
    return text_model(transformers.BertForMaskedLM, config, 8, 256)


def llama():
    sizes = {"num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=8192, hidden_size=256, intermediate_size=768, use_cache=False, **sizes
    )
    return text_model(transformers.LlamaForCausalLM, config, 4, 512)


def t5_encoder():
    config = transformers.T5Config(vocab_size=4096, d_model=256, d_ff=1024, num_layers=4, num_heads=4)
    return text_model(transformers.T5ForTokenClassification, config, 8, 256)


def gpt_neox():
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    config = transformers.GPTNeoXConfig(vocab_size=8192, hidden_size=256, use_cache=False, **sizes)
    return text_model(transformers.GPTNeoXForCausalLM, config, 4, 512)


#: Each model's builder, and the linear layers that get adapters. The rules were developed on the first six.
MODELS = {
    "resnet18": (lambda: image_model("resnet18", 16), ["fc"]),
    "efficientnet_b0": (lambda: image_model("efficientnet_b0", 8), ["classifier"]),
    "convnext_tiny": (lambda: image_model("convnext_tiny", 4), ["fc1", "fc2"]),
    "swin_tiny": (lambda: image_model("swin_tiny_patch4_window7_224", 4), ["qkv", "proj"]),
    "bert": (bert, ["query", "value"]),
    "llama": (llama, ["q_proj", "v_proj"]),
    "densenet121": (lambda: image_model("densenet121", 4), ["classifier"]),
    "mobilenetv2": (lambda: image_model("mobilenetv2_100", 8), ["classifier"]),
    "vit_small": (lambda: image_model("vit_small_patch16_224", 8), ["qkv"]),
    "mixer_s16": (lambda: image_model("mixer_s16_224", 8), ["fc1"]),
    "t5_encoder": (t5_encoder, ["q", "v"]),
    "gpt_neox": (gpt_neox, ["query_key_value"]),
}


def measured(name, mode):
    """The model's graph, how it is trained, and the real step."""
    build, targets = MODELS[name]
    module, inputs = build()
    graph = costmodel.from_torch(module, inputs)
    training = trained_as(mode, module, targets, RANK)
    return graph, training, real_step(module, inputs)


def compared(graph, training, real):
    """The errors of the multiply-adds and of the peak. Neither depends on which CPU it is."""
    predicted = costmodel.estimate(graph, "rpi5", threads=torch.get_num_threads(), training=training)
    errors = predicted.macs / real.macs - 1, predicted.peak_memory_bytes / real.peak_bytes - 1
    marked = f"  {len(predicted.inaccurate_nodes)} marked" * bool(predicted.inaccurate_nodes)
    sizes = f"{real.macs / 1e9:8.2f} G {errors[0]:+7.2%} {real.peak_bytes / 2**20:8.0f} MiB {errors[1]:+7.2%}"
    return errors, sizes + marked


def main(names):
    warnings.simplefilter("ignore")
    print(f"{'model':<16} {'trained':<12} {'real MACs':>10} {'error':>7} {'real peak':>12} {'error':>7}")
    errors = []
    for name in names:
        for mode in ("whole", "half frozen", "LoRA"):
            found, text = compared(*measured(name, mode))
            errors.append(found)
            print(f"{name:<16} {mode:<12} {text}", flush=True)
    for what, column in zip(("MACs", "peak memory"), zip(*errors, strict=True), strict=True):
        print(f"{what}: mean error {mean(map(abs, column)):.2%}, largest {max(map(abs, column)):.2%}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODELS))
