"""How many of timm's models are estimated, and how many with no marked node.

Usage: python -m benchmarks.timm_coverage CACHE, after `benchmarks.timm_graphs CACHE`.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from benchmarks.timm_graphs import FAMILIES, read
from costmodel import CostModelError, estimate
from costmodel.common.cache import collector_paused


def _marks(model, path):
    """A model whose operators change with its batch has no graph in the cache, and goes by its name."""
    with collector_paused():
        graph = read(path) if path else ""
        est = estimate(
            f"timm:{model}" if isinstance(graph, str) else graph, "l4", dtype="amp-float16", batch=8
        )
        return {str(reasons[0]).partition(";")[0] for reasons in est.inaccurate_nodes.values()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    cache = parser.parse_args().cache
    models = json.loads((cache / FAMILIES).read_text())
    failed, marked = {}, defaultdict(set)
    paths = {path.stem.partition("@")[0]: path for path in sorted(cache.glob("*[0-9].pickle"))}
    for model in models:
        try:
            reasons = _marks(model, paths.get(model))
        except CostModelError as error:
            failed[model] = error
            continue
        for reason in reasons:
            marked[reason].add(model)
    unmarked = len(models) - len(failed) - len(set().union(*marked.values()))
    print(f"Of {len(models)} models, {len(models) - len(failed)} are estimated, {unmarked} with no mark.")
    for model, error in failed.items():
        print(f"{model}: {error}")
    for reason, names in marked.items():
        print(f"{len(names)}, such as {min(names)}: {reason}")


if __name__ == "__main__":
    main()
