"""Models as they come, traced and then run on the CPU: MACs, peak activation memory and tracing time.

Usage: python -m benchmarks.torch_models [NAME ...] [--export]. Needs the `models` extra. The models have
random weights and few layers, and nothing is downloaded.
"""

import argparse
import copy
import statistics
import time
import warnings

import torch
import torchvision
import transformers as hf
from torch import nn
from torch.utils import flop_counter

import costmodel


class Dlrm(nn.Module):
    def __init__(self, tables=8, width=64):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(10_000, width, mode="sum") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, 512), nn.ReLU(), nn.Linear(512, width), nn.ReLU())
        self.top = nn.Sequential(
            nn.Linear(width + tables * (tables + 1) // 2, 512), nn.ReLU(), nn.Linear(512, 1)
        )

    def forward(self, dense, indices, offsets):
        dense = self.bottom(dense)
        features = torch.stack(
            [dense, *(bag(i, offsets) for bag, i in zip(self.bags, indices, strict=True))], 1
        )
        rows, columns = torch.tril_indices(features.shape[1], features.shape[1], -1)
        pairs = (features @ features.mT)[:, rows, columns]
        return self.top(torch.cat([dense, pairs], 1)).sigmoid()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(512, 1000)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(
            self.embed(ids), lengths, batch_first=True, enforce_sorted=False
        )
        return self.head(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def _ids(batch=2, length=128):
    return torch.randint(5, 1000, (batch, length))


def _gpt2():
    module = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=3)).eval()
    with torch.no_grad():
        cache = module(_ids()).past_key_values
    return module, {"input_ids": _ids(length=4), "past_key_values": cache}


_DECODER = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 3, "vocab_size": 2000}
_DECODER |= {"num_attention_heads": 8, "num_key_value_heads": 2}
_VISION = {"weights": None, "weights_backbone": None}
_DETECTOR = {**_VISION, "min_size": 320, "max_size": 320}
MODELS = {
    "bert": lambda: (
        hf.BertModel(hf.BertConfig(num_hidden_layers=3)),
        {"input_ids": _ids(), "attention_mask": (torch.arange(128) < torch.tensor([[128], [90]])).long()},
    ),
    "gpt2 with its cache": _gpt2,
    "t5": lambda: (
        hf.T5ForConditionalGeneration(hf.T5Config(num_layers=2, vocab_size=2000)),
        {"input_ids": _ids(), "decoder_input_ids": _ids(length=32)},
    ),
    "whisper": lambda: (
        hf.WhisperForConditionalGeneration(hf.WhisperConfig(encoder_layers=2, decoder_layers=2)),
        {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": _ids(1, 16)},
    ),
    "clip": lambda: (
        hf.CLIPModel(
            hf.CLIPConfig(text_config={"num_hidden_layers": 2}, vision_config={"num_hidden_layers": 2})
        ),
        {"input_ids": _ids(4, 32), "pixel_values": torch.randn(2, 3, 224, 224)},
    ),
    "detr": lambda: (
        hf.DetrForObjectDetection(hf.DetrConfig(encoder_layers=2, decoder_layers=2)),
        {"pixel_values": torch.randn(1, 3, 320, 320)},
    ),
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER)), {"input_ids": _ids()}),
    "mixtral": lambda: (hf.MixtralForCausalLM(hf.MixtralConfig(**_DECODER)), {"input_ids": _ids()}),
    "mixtral, expert by expert": lambda: (
        hf.MixtralForCausalLM(hf.MixtralConfig(**_DECODER, experts_implementation="eager")),
        {"input_ids": _ids()},
    ),
    "faster r-cnn": lambda: (
        torchvision.models.detection.fasterrcnn_resnet50_fpn(**_DETECTOR),
        {"images": [torch.rand(3, 320, 320)]},
    ),
    "retinanet": lambda: (
        torchvision.models.detection.retinanet_resnet50_fpn(**_DETECTOR),
        {"images": [torch.rand(3, 320, 320)]},
    ),
    "deeplabv3": lambda: (
        torchvision.models.segmentation.deeplabv3_resnet50(**_VISION),
        {"x": torch.rand(1, 3, 256, 256)},
    ),
    "dlrm": lambda: (
        Dlrm(),
        {"dense": torch.rand(512, 13), "indices": list(_ids(8, 2048)), "offsets": torch.arange(0, 2048, 4)},
    ),
    "lstm, packed": lambda: (Tagger(), {"ids": _ids(16, 64), "lengths": torch.arange(64, 0, -4)}),
}


def _attention_flops(query, key, value, *_, **__):
    return 2 * query[0] * query[1] * query[2] * key[2] * (query[3] + value[3])


#: PyTorch's counter has no formula for these two CPU kernels.
_FORMULAS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
    torch.ops.aten._grouped_mm: lambda left, right, *_, **__: 2 * left[0] * left[1] * right[-1],
}


def counted_macs(run):
    with flop_counter.FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter:
        run()
    return counter.get_total_flops() // 2


def allocated_peak(run):
    """The most that the CPU's allocator held at once, without and with what kernels take for themselves."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    calls = [event for event in events if event.name().startswith(("aten::", "torchvision::"))]
    changes = [(event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"]
    live = between = within = end_ns = 0
    for call in calls:
        if call.start_ns() >= end_ns:
            end_ns = call.start_ns() + call.duration_ns()
            while changes and changes[0][0] <= end_ns:
                live += changes.pop(0)[1]
                within = max(within, live)
            between = max(between, live)
    return between, within


def _cpu_seconds(function):
    start = time.process_time()
    return function(), time.process_time() - start


def _export_seconds(module, kwargs):
    try:
        _, seconds = _cpu_seconds(
            lambda: torch.onnx.export(module, kwargs=kwargs, dynamo=True, verbose=False)
        )
    except torch.onnx.OnnxExporterError:
        return "refused"
    return f"{seconds:.1f}"


def compared(module, kwargs):
    """Our MACs over the counter's, our peak over each real one, the marked nodes, and the trace's seconds."""
    graph, trace_s = _cpu_seconds(lambda: costmodel.from_torch(module, (), kwargs))
    estimate = costmodel.estimate(graph, "ryzen-5950x", runtime="pytorch")
    inputs = sum(estimate.tensors.loc[graph.graph["inputs"], "bytes"])
    first, second = (copy.deepcopy(kwargs) for _ in range(2))
    module.eval().requires_grad_(False)
    with torch.no_grad():
        macs = counted_macs(lambda: module(**first))
        peaks = allocated_peak(lambda: module(**second))
    ours = estimate.peak_memory_bytes - estimate.weight_bytes
    return (
        estimate.macs / macs,
        [ours / (peak + inputs) for peak in peaks],
        estimate.inaccurate_nodes,
        trace_s,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument(
        "--export", action="store_true", help="also time torch.onnx.export (needs onnxscript)"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Imports are paid once.
    costmodel.from_torch(nn.Conv1d(2, 2, 1), torch.zeros(1, 2, 2))
    if arguments.export:
        _export_seconds(nn.Linear(2, 2).eval(), {"input": torch.zeros(2)})
    print("| Model | MACs / counted | Peak / tensors | Peak / with scratch | Marked | Trace s | Export s |")
    errors = []
    for name in arguments.names:
        module, kwargs = MODELS[name]()
        macs, peaks, marked, trace_s = compared(module, kwargs)
        errors.append([abs(ratio - 1) for ratio in peaks])
        cells = [name, f"{macs:.4f}", *(f"{ratio:.3f}" for ratio in peaks), len(marked), f"{trace_s:.2f}"]
        print(
            "", *cells, _export_seconds(module, kwargs) if arguments.export else "", "", sep=" | ", flush=True
        )
    tensors, with_scratch = map(statistics.median, zip(*errors, strict=True))
    print(f"Median error of the peak: {tensors:.1%}, and {with_scratch:.1%} with the kernels' scratch memory")


if __name__ == "__main__":
    main()
