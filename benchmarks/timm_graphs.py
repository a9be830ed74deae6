"""Traces timm's models by name, and keeps the graphs in a folder for the benchmarks that need them.

Usage: python -m benchmarks.timm_graphs CACHE [MEASUREMENTS]. With the folder of measurements, it also traces
each model of models_timm_gpu.csv at the sizes that it was timed at.
"""

import argparse
import csv
import pickle
import random
from pathlib import Path

from costmodel import CostModelError, from_torch
from costmodel.common.cache import collector_paused
from costmodel.frontends.pytorch.named_models import build

_FOLDING = ("reparameterize", "fuse", "switch_to_deploy")


def path_of(cache, model, side=None, folded=False):
    """`folded`: after timm's `reparameterize_model`, which some of the table's runs used."""
    return Path(cache, f"{model}@{side or 'default'}{'+folded' * folded}.pickle")


def read(path):
    """A graph, or the message of the error that tracing gave."""
    return pickle.loads(path.read_bytes())


def trace(cache, model, side):
    import timm.utils
    import torch

    def keep(module, shape, folded):
        graph = from_torch(module, torch.empty(shape, device="meta"), dynamic_batch=True)
        graph.graph.update(name=model, module_parameters=sum(p.numel() for p in module.parameters()))
        path_of(cache, model, side, folded).write_bytes(pickle.dumps(graph))

    try:
        channels = getattr(timm.models.get_pretrained_cfg(model), "input_size", (3,))[0]
        module, examples, _ = build("timm", model, {"input": (1, channels, side, side)} if side else {})
        keep(module, examples["input"].shape, False)
    except CostModelError as error:
        path_of(cache, model, side).write_bytes(pickle.dumps(str(error)))
        return
    if any(hasattr(part, name) for part in module.modules() for name in _FOLDING):
        try:
            with torch.device("meta"):
                keep(
                    timm.utils.reparameterize_model(module.eval().to("meta"), inplace=True),
                    examples["input"].shape,
                    True,
                )
        except Exception as error:  # each model folds in its own way
            print(f"{model} cannot be folded: {error}")


def default_side(model):
    import timm

    return getattr(timm.models.get_pretrained_cfg(model), "input_size", (224,))[-1]


def main():
    import timm

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("measurements", type=Path, nargs="?")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    wanted = {(model, default_side(model)) for model in timm.list_models()}
    if arguments.measurements:
        with open(arguments.measurements / "models_timm_gpu.csv") as file:
            rows = [row for row in csv.DictReader(file) if row["runtime"] in ("torch2.4", "torch2.9")]
        wanted |= {(row["model"], int(row["img_size"])) for row in rows if timm.is_model(row["model"])}
    # In a random order, a run that is cut short is still a fair sample.
    for model, side in random.Random(0).sample(sorted(wanted), len(wanted)):
        if not path_of(arguments.cache, model, side).exists():
            with collector_paused():
                trace(arguments.cache, model, side)


if __name__ == "__main__":
    main()
