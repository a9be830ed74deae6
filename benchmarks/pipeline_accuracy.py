"""Whisper as a pipeline, against the sum of its steps estimated one by one.

    python -m benchmarks.pipeline_accuracy [openai/whisper-tiny] [--tokens 224]

It needs torch and transformers, and reads the model's config alone. The pipeline has one graph for all the
decoder's later steps, with the cache's length free. The sum traces the decoder anew at each length.
"""

import argparse
import time

import networkx as nx
import pandas as pd
import torch
from transformers import DynamicCache, EncoderDecoderCache, WhisperConfig, WhisperForConditionalGeneration

import costmodel

#: Start of transcript, language, task, and no timestamps.
PROMPT = 4
NPU = costmodel.Device(
    name="npu",
    kind="accelerator",
    clock_mhz=1000,
    array=(32, 64),
    on_chip_mib=2,
    launch_us=5,
    memory_bandwidth_gb_s=25,
    peak_tflops={"int8": 4.096, "float16": 2.048},
)
DEVICES = [(NPU, "float16"), ("l4", "float16"), ("rpi5", None)]


class FirstStep(torch.nn.Module):
    """Reads the prompt, and projects the audio into the keys and values that every later step attends to."""

    def __init__(self, model: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.decoder, self.head = model.model.decoder, model.proj_out

    def forward(self, tokens: torch.Tensor, audio: torch.Tensor) -> list[torch.Tensor]:
        return self.step(tokens, audio, EncoderDecoderCache(DynamicCache(), DynamicCache()))

    def step(
        self, tokens: torch.Tensor, audio: torch.Tensor, cache: EncoderDecoderCache
    ) -> list[torch.Tensor]:
        hidden = self.decoder(tokens, encoder_hidden_states=audio, past_key_values=cache, use_cache=True)[0]
        layers = [*cache.self_attention_cache.layers, *cache.cross_attention_cache.layers]
        return [self.head(hidden[:, -1]), *(part for layer in layers for part in (layer.keys, layer.values))]


class LaterStep(FirstStep):
    def forward(
        self, tokens, audio, own: list[torch.Tensor], cross: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        caches = [DynamicCache(), DynamicCache()]
        for cache, tensors in zip(caches, (own, cross), strict=True):
            for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
                cache.update(keys[:, :, :0], values[:, :, :0], layer)
                cache.layers[layer].keys, cache.layers[layer].values = keys, values
        return self.step(tokens, audio, EncoderDecoderCache(*caches))[: 1 + len(own)]


class Whisper:
    def __init__(self, config: WhisperConfig) -> None:
        with torch.device("meta"):
            self.model, self.config = WhisperForConditionalGeneration(config).eval(), config
        self.audio = torch.empty(1, config.max_source_positions, config.d_model, device="meta")

    def encoder(self) -> nx.DiGraph:
        shape = (1, self.config.num_mel_bins, 2 * self.config.max_source_positions)
        return costmodel.from_torch(self.model.model.encoder, (torch.empty(shape, device="meta"),))

    def first_step(self) -> nx.DiGraph:
        return costmodel.from_torch(
            FirstStep(self.model), (torch.ones(1, PROMPT, dtype=torch.long), self.audio)
        )

    def later_step(self, past: int, free: bool = False) -> nx.DiGraph:
        heads, count = self.config.decoder_attention_heads, 2 * self.config.decoder_layers
        own, cross = (
            [torch.empty(1, heads, length, self.config.d_model // heads, device="meta") for _ in range(count)]
            for length in (past, self.config.max_source_positions)
        )
        shapes = (None, None, [{2: torch.export.Dim("past")}] * count, [None] * count) if free else None
        example = (torch.ones(1, 1, dtype=torch.long), self.audio, own, cross)
        return costmodel.from_torch(LaterStep(self.model), example, dynamic_shapes=shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="openai/whisper-tiny")
    parser.add_argument("--tokens", type=int, default=224)
    arguments = parser.parse_args()
    whisper = Whisper(WhisperConfig.from_pretrained(arguments.model))
    pasts = range(PROMPT, PROMPT + arguments.tokens - 1)
    encoder, first = whisper.encoder(), whisper.first_step()
    parts = [
        costmodel.Part(encoder, name="encoder"),
        costmodel.Part(first, name="first token"),
        costmodel.Part(
            whisper.later_step(8, True), name="decoder", dims={"past": pasts}, weights_of="first token"
        ),
    ]
    steps, rows = [encoder, first, *map(whisper.later_step, pasts)], {}
    for device, dtype in DEVICES:
        started_s = time.process_time()
        whole = costmodel.estimate_pipeline(parts, device, dtype=dtype)
        between_s = time.process_time()
        sum_s = sum(costmodel.estimate(step, device, dtype=dtype).latency_s for step in steps)
        rows[whole.device_name] = {
            "pipeline ms": 1e3 * whole.latency_s,
            "sum ms": 1e3 * sum_s,
            "difference %": 100 * (whole.latency_s / sum_s - 1),
            "encoder's share": whole.table["share"]["encoder"],
            "inaccurate share": whole.inaccurate_share,
            "pipeline's CPU s": between_s - started_s,
            "sum's CPU s": time.process_time() - between_s,
        }
    print(pd.DataFrame(rows).round(3).to_string())


if __name__ == "__main__":
    main()
