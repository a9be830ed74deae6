"""The traced timm models as observations for the GPU fit: all to score, and some of each family to fit."""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from benchmarks.timm_graphs import FAMILIES, newest_rows, path_of
from benchmarks.timm_rows import lowered_rows
from costmodel.calibration.gpu.observation import Observation

#: More networks of one family slow the fit and change little.
FITTED_A_FAMILY = 2
#: The independent measurements that one card's rows in one mode count as.
_WORTH = 200
#: Their attention has three or five axes, which PyTorch has run in float32 only since 2.5.
_CHANGED_SINCE_2_4 = ("nest", "hiera", "twins", "vision_transformer_sam")


class Traced(NamedTuple):
    cells: dict
    observation: Observation
    is_fitted: bool


def traced_models(cache, kept, measurements, known_families, a_family=None):
    """`known_families` is by model, for those that are fitted from ONNX files too: they leave a fit together.

    `a_family` limits the networks of each family.
    """
    modules = json.loads(Path(cache, FAMILIES).read_text())
    families = {modules[model]: family for model, family in known_families.items() if model in modules}
    rows = [row for row in newest_rows(measurements) if row["model"] in modules]
    networks = defaultdict(list)
    for network in sorted({_network(row) for row in rows}, key=lambda each: crc32(repr(each).encode())):
        if path_of(cache, *network).exists():
            networks[modules[network[0]]].append(network)
    fitted = {network for own in networks.values() for network in own[:FITTED_A_FAMILY]}
    scored = {network for own in networks.values() for network in own[:a_family]}
    wanted = [row for row in rows if _network(row) in scored]
    for cells, kernels, _ in lowered_rows(cache, wanted, kept):
        module, series = modules[cells["model"]], ("traced", cells["device"], cells["exec"], cells["layout"])
        observation = Observation(
            cells["device"],
            kernels,
            "wall",
            float(cells["latency_ms"]) / 1e3,
            series,
            is_model=True,
            source="timm",
            worth=_WORTH,
            family=families.get(module, module),
        )
        is_outdated = cells["runtime"] == "torch2.4" and module in _CHANGED_SINCE_2_4
        # The rows in bfloat16 under autocast repeat those in float16.
        is_fitted = _network(cells) in fitted and not is_outdated and cells["dtype"] != "amp_bf16"
        yield Traced(cells, observation, is_fitted)


def _network(row):
    return row["model"], int(row["img_size"])
