"""Traces timm's models by name, and keeps the graphs in a folder for the benchmarks that need them.

Usage: python -m benchmarks.timm_graphs CACHE [MEASUREMENTS]. With the folder of measurements, it also traces
each model of models_timm_gpu.csv at the sizes that it was timed at.
"""

import argparse
import csv
import json
import pickle
import random
import re
from collections import defaultdict
from itertools import count
from pathlib import Path

from costmodel import CostModelError, from_torch
from costmodel.common.cache import collector_paused
from costmodel.frontends.pytorch.named_models import build

#: In the cache: the module of timm that defines each model.
FAMILIES = "families.json"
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
        graph.graph["own_norms"] = [
            path for path, part in module.named_modules() if hasattr(part, "_fast_norm")
        ]
        path_of(cache, model, side, folded).write_bytes(pickle.dumps(graph))

    try:
        channels = getattr(timm.models.get_pretrained_cfg(model), "input_size", (3,))[0]
        module, examples, *_ = build("timm", model, {"input": (1, channels, side, side)} if side else {})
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


def newest_rows(measurements):
    """Those of each card's newest PyTorch, for each mode and layout."""
    with open(Path(measurements, "models_timm_gpu.csv")) as file:
        rows = [row for row in csv.DictReader(file) if row["mode"] == "infer"]

    def setting(row):
        return row["device"], row["exec"], row["layout"]

    def version(row):
        return list(map(int, re.findall(r"\d+", row["runtime"])))

    newest = {setting(row): row["runtime"] for row in sorted(rows, key=version)}
    return [row for row in rows if row["runtime"] == newest[setting(row)]]


def default_side(model):
    import timm

    return getattr(timm.models.get_pretrained_cfg(model), "input_size", (224,))[-1]


def in_turn(networks, families):
    """One of each family, then a second of each, and so on, so that a run that is cut short has them all."""
    turns = defaultdict(count)
    shuffled = random.Random(0).sample(sorted(networks), len(networks))
    return sorted(shuffled, key=lambda network: next(turns[families.get(network[0])]))


def main():
    import timm

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("measurements", type=Path, nargs="?")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    families = {m: family for family in timm.list_modules() for m in timm.list_models(module=family)}
    Path(arguments.cache, FAMILIES).write_text(json.dumps(families))
    timed = set()
    if arguments.measurements:
        rows = newest_rows(arguments.measurements)
        timed = {(row["model"], int(row["img_size"])) for row in rows if timm.is_model(row["model"])}
    others = {(model, default_side(model)) for model in families.keys() - dict(timed).keys()}
    for model, side in (*in_turn(timed, families), *in_turn(others, families)):
        if not path_of(arguments.cache, model, side).exists():
            with collector_paused():
                trace(arguments.cache, model, side)


if __name__ == "__main__":
    main()
