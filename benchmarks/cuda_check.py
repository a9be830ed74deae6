"""Calibrate a CUDA card, time whole models on it, and check the predictions, in about ten minutes.

    python -m benchmarks.cuda_check --output my-card [MODEL.onnx ...]

It writes spec.toml (the fitted spec), kernels.csv (what that was fitted to) and models.csv (a row for each
model, batch and precision). No whole model is fitted. `--device cpu` rehearses every step on tiny sizes.
"""

import argparse
import sys
import warnings
from collections.abc import Iterator
from math import prod
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import nn

import costmodel
from costmodel.calibration.budget import Budget
from costmodel.calibration.gpu.cuda_card import datasheet_of, fit_to_kernels
from costmodel.calibration.gpu.probes import kernel_list

CALIBRATION_SHARE = 0.3
#: Precision and layout, the most used first.
SETTINGS = [("float16", None), ("float32", None), ("amp-float16", "channels_last"), ("tf32", None)]
SPECS = ("before", "calibrated")
#: About one CPU core, described as a card.
REHEARSAL_SPEC = costmodel.Device(
    name="rehearsal",
    kind="gpu",
    sms=4,
    clock_mhz=3000,
    memory_gib=0.1,
    memory_bandwidth_gb_s=10,
    peak_tflops={"float32": 0.05},
)


class Model(NamedTuple):
    name: str
    #: A module on the meta device, a zoo name or a path.
    source: Any
    large_batch: int
    #: For a module, the shape of one sample.
    sample: tuple[int, ...] = ()


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class SelfAttention(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.qkv, self.out, self.causal = nn.Linear(width, 3 * width), nn.Linear(width, width), causal

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


def transformer(width: int, layers: int, causal: bool) -> nn.Module:
    blocks: list[nn.Module] = []
    for _ in range(layers):
        mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        blocks += (
            Residual(nn.LayerNorm(width), SelfAttention(width, causal)),
            Residual(nn.LayerNorm(width), *mlp),
        )
    return nn.Sequential(*blocks)


def convolutional(widths: list[int], depthwise: bool) -> nn.Module:
    def unit(channels: int, filters: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups, bias=False)
        return [convolution, nn.BatchNorm2d(filters), nn.SiLU() if depthwise else nn.ReLU()]

    layers = unit(3, widths[0], 3, 2)
    for before, width in zip([widths[0], *widths], widths, strict=False):
        layers += unit(before, width, 3, 2)
        inner = 4 * width if depthwise else width // 2
        for _ in range(3):
            middle = unit(inner, inner, 3, groups=inner if depthwise else 1)
            layers.append(Residual(*unit(width, inner, 1), *middle, *unit(inner, width, 1)))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000))


def models(rehearsal: bool) -> list[Model]:
    with torch.device("meta"):
        if rehearsal:
            return [
                Model("encoder", transformer(64, 1, causal=False), 4, (16, 64)),
                Model("depthwise", convolutional([8], depthwise=True), 4, (3, 16, 16)),
            ]
        return [
            Model("encoder", transformer(768, 12, causal=False), 64, (197, 768)),
            Model("decoder", transformer(2048, 8, causal=True), 4, (1024, 2048)),
            Model("residual", convolutional([128, 256, 512, 1024], depthwise=False), 64, (3, 224, 224)),
            Model("depthwise", convolutional([32, 64, 128, 256], depthwise=True), 64, (3, 224, 224)),
            *(Model(name, name, 32) for name in ("resnet50", "mobilenet_v2", "bert_base")),
        ]


def points(chosen: list[Model], spec: costmodel.Device) -> Iterator[tuple[Model, int, str, str | None]]:
    """Every model in one setting before the next, so that a short run covers them all."""
    for dtype, layout in SETTINGS:
        if not spec.peak(dtype.removeprefix("amp-"), matrix=True).caveat:
            yield from ((model, batch, dtype, layout) for model in chosen for batch in (1, model.large_batch))


def check(model: Model, batch: int, options: dict[str, Any], device: str, specs: list[Any]) -> dict[str, Any]:
    if model.sample:
        example = torch.empty(batch, *model.sample, device="meta")
        graph, sizes = costmodel.from_torch(model.source, example), {}
        run = costmodel.measure(model.source, example_args=example, device=device, **options)
    else:
        graph, sizes = model.source, {"batch": batch}
        run = costmodel.measure(graph, runtime="pytorch", device=device, **sizes, **options)
    row = {"measured_s": run.median_s, "fastest_s": run.latency_s, "kernel_sum_s": run.kernel_sum_s}
    for name, spec in zip(SPECS, specs, strict=True):
        est = costmodel.estimate(graph, spec, **sizes, **options)
        low, high = est.interval_s or (0, 0)
        row |= {f"{name}_s": est.latency_s, f"{name}_in_interval": low <= run.median_s <= high}
    return row


def summary(table: pd.DataFrame) -> pd.DataFrame:
    columns = {}
    for name in SPECS:
        columns[f"mean error, {name}"] = (table[f"{name}_s"] / table["measured_s"] - 1).abs()
        columns[f"in interval, {name}"] = table[f"{name}_in_interval"]
    groups = table["batch"].map(lambda batch: "batch 1" if batch == 1 else "large batch")
    return pd.DataFrame(columns).groupby(groups.rename(None)).mean()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("graphs", nargs="*", type=Path, help="more ONNX files with a free batch dimension")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu to rehearse")
    parser.add_argument("--output", type=Path, default=Path("cuda-check"), help="the folder to write")
    parser.add_argument("--minutes", type=float, default=10, help="no model is started after this")
    args = parser.parse_args(argv)
    deadline, rehearsal = perf_counter() + 60 * args.minutes, args.device == "cpu"
    spec = REHEARSAL_SPEC if rehearsal else datasheet_of(args.device)
    args.output.mkdir(parents=True, exist_ok=True)

    kernels = kernel_list(spec)
    if rehearsal:
        kernels = [row for row in kernels if prod(n or 1 for n in row.values() if isinstance(n, int)) < 2**18]
    print(f"Timing {len(kernels)} kernels on {spec.title or spec.name}", file=sys.stderr)
    budget = Budget(1 if rehearsal else 60 * args.minutes * CALIBRATION_SHARE)
    fitted, kernels = fit_to_kernels(args.device, budget, spec, kernels)
    fitted.save(args.output / "spec.toml")
    pd.DataFrame(kernels).convert_dtypes().to_csv(
        args.output / "kernels.csv", index=False, float_format="%.5g"
    )

    rows = []
    chosen = [*models(rehearsal), *(Model(path.stem, path, 32) for path in args.graphs)]
    for model, batch, dtype, layout in points(chosen, spec):
        if perf_counter() > deadline and rows:
            print("Out of time: the other settings are left out.", file=sys.stderr)
            break
        point = {"model": model.name, "batch": batch, "dtype": dtype, "layout": layout}
        print(*filter(None, point.values()), file=sys.stderr)
        try:
            times = check(model, batch, {"dtype": dtype, "layout": layout}, args.device, [spec, fitted])
        except costmodel.CostModelError as error:
            warnings.warn(f"{model.name} is left out: {error}", stacklevel=1)
            continue
        rows.append({"device": spec.name, "pytorch": torch.__version__} | point | times)
        # After each model, so that an interrupted run loses nothing.
        pd.DataFrame(rows).to_csv(args.output / "models.csv", index=False, float_format="%.5g")
    if not rows:
        raise costmodel.CostModelError("No model ran: see the warnings above.")
    print(summary(pd.DataFrame(rows)).to_string(float_format="{:.0%}".format))
    print(f"{len(rows)} runs. Wrote spec.toml, kernels.csv and models.csv in {args.output}")
    if rehearsal:
        print("This was a rehearsal on the CPU: its figures say nothing about a GPU.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except costmodel.CostModelError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
