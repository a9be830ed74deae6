"""The time of collectives against nccl-tests, and the fit of the links' terms. It takes seconds.

    python -m benchmarks.collectives DATA [--specs FOLDER]

DATA holds collectives.csv. --specs writes each measured card's terms, and the defaults, into that folder.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
from scipy.optimize import least_squares

import costmodel
from costmodel.hardware.link_fit import LinkFit
from costmodel.ir.work import Collective, Exchange
from costmodel.timing.collectives import DEFAULTS_FILE, collective_s, shipped_defaults

#: Each term's start, and its bounds.
TERMS = {
    "launch_us": (5.0, 0.0, 100.0),
    "hop_us": (1.0, 0.0, 100.0),
    "chunk_us": (5.0, 0.0, 1000.0),
    "efficiency": (0.7, 0.05, 1.0),
    "ranks_exponent": (0.0, -4.0, 1.0),
    "switch_reduce_gain": (1.0, 0.5, 4.0),
}


def errors(rows, fit):
    """The logarithm of each prediction over its measurement."""
    nodes = {name: costmodel.device(name).replace(fitted_links=fit) for name in set(rows.device)}
    nodes = {name: costmodel.Cluster.of(card, 8) for name, card in nodes.items()}
    times_s = [collective_s(row.collective, nodes[row.device]) for row in rows.itertuples()]
    return np.log(np.array(times_s) * 1e6 / rows.latency_us.to_numpy())


def fitted(rows):
    def as_fit(values):
        return LinkFit(**dict(zip(TERMS, map(float, values), strict=True)))

    start, *bounds = zip(*TERMS.values(), strict=True)
    found = least_squares(
        lambda x: errors(rows, as_fit(x)), start, bounds=bounds, loss="soft_l1", f_scale=0.1
    )
    return as_fit([f"{value:.3g}" if abs(value) > 1e-3 else 0 for value in found.x])


def median_error(logs):
    return f"{np.median(np.abs(np.expm1(logs))):.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--specs", type=Path)
    arguments = parser.parse_args()
    rows = pd.read_csv(arguments.data / "collectives.csv")
    rows["collective"] = [
        Collective(Exchange(row.op.replace("alltoall", "all_to_all")), row.size_bytes, row.gpus)
        for row in rows.itertuples()
    ]
    print("| Card | Link | Rows | Fitted | Sizes left out | Card left out |\n|---|---|---|---|---|---|")
    for (link, name), own in rows.groupby(["link", "device"]):
        fit, odd = fitted(own), np.log2(own.size_bytes).round() % 2 == 1
        by_size = np.concatenate([errors(own[half], fitted(own[~half])) for half in (odd, ~odd)])
        by_card = errors(own, fitted(rows[(rows.link == link) & (rows.device != name)]))
        figures = " | ".join(map(median_error, (errors(own, fit), by_size, by_card)))
        print(f"| {name} | {link} | {len(own)} | {figures} |")
        if arguments.specs:
            path = arguments.specs / f"{name}.toml"
            costmodel.device(path).replace(fitted_links=fit).save(path)
    if arguments.specs:
        direct, host = (fitted(rows[rows.link == link]) for link in ("nvlink", "pcie"))
        data = "nccl-tests on one node, from aiconfigurator. The network's values are usual ones, not fitted."
        defaults = shipped_defaults().model_copy(update={"data": data, "direct": direct, "host": host})
        (arguments.specs / DEFAULTS_FILE).write_text(tomli_w.dumps(defaults.model_dump()))


if __name__ == "__main__":
    main()
