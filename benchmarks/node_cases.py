"""Estimate the onnx wheel's node test cases, and check shapes and types against their expected outputs.

    python -m benchmarks.node_cases [--runtime R --device D] [--verbose]

Each case runs with only its inputs' shapes, where a wrong shape must be marked, and again with their values
too. An operator and its expansion into simpler ones must have the same MACs. Exits 1 on any fault.
"""

import argparse
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import costmodel
from costmodel.ir.tensor import NAMES

#: Older files are refused on purpose.
OLDEST_OPSET = 7
FAULTS = ("crashed", "refused", "wrong and unmarked", "MACs differ from the expansion's")
#: Expansions with more products than the operator: keys outside the window or not in use, one more
#: position, and a padded matrix product for what AffineGrid does a point at a time.
WASTEFUL_EXPANSIONS = ("local_window", "nonpad", "padded_kv", "causal_conv_with_state", "affine_grid")


def arrays_by_name(infos, data):
    """Tensors only: a sequence or an absent optional has no one shape."""
    pairs = (
        (info.name, numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item)
        for info, item in zip(infos, data, strict=False)
    )
    return {name: np.asarray(item) for name, item in pairs if isinstance(item, np.ndarray | np.generic)}


def verdict(case, estimator, with_values):
    """(verdict, detail, MACs where nothing is marked)"""
    graph = case.model.graph
    inputs, outputs = map(arrays_by_name, (graph.input, graph.output), case.data_sets[0])
    values = {name: array for name, array in inputs.items() if with_values and array.dtype.kind in "biuf"}
    shapes = {name: array.shape for name, array in inputs.items()}
    try:
        estimate = estimator.estimate(case.model, shapes=shapes, values=values)
        estimate.to_dict()
    except costmodel.CostModelError as error:
        return "refused", str(error), None
    except Exception as error:
        return "crashed", repr(error), None
    if estimate.inaccurate_nodes:
        return "marked", estimate.rows("caveats")[0].detail, None
    found = {row.name: (row.shape, row.dtype) for row in estimate.rows("tensors")}
    for info in graph.output:
        if info.name in outputs:
            expected = outputs[info.name].shape, NAMES.get(info.type.tensor_type.elem_type)
            if found.get(info.name) != expected:
                return "wrong and unmarked", f"{info.name} is {found.get(info.name)}, not {expected}", None
    return "exact", "", estimate.macs


def verdicts(cases, estimator, with_values):
    found = {case.name: verdict(case, estimator, with_values) for case in cases}
    for name, (kind, detail, macs) in found.items():
        whole, is_expansion, _ = name.partition("_expanded")
        fused = found.get(whole, (None,))[-1]
        if is_expansion and None not in (macs, fused) and macs != fused:
            explained = any(part in name for part in WASTEFUL_EXPANSIONS) and macs > fused
            kind, detail = kind if explained else FAULTS[-1], f"{fused} against {macs}"
        yield name, kind, detail


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="h100-sxm")
    parser.add_argument("--runtime", default="plain")
    parser.add_argument("--verbose", action="store_true", help="also list the marked cases")
    arguments = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = [
            case
            for case in collect_testcases(None)
            if all(entry.version >= OLDEST_OPSET for entry in case.model.opset_import if not entry.domain)
        ]
    estimator = costmodel.Estimator(arguments.device, runtime=arguments.runtime)
    faults = 0
    for title, with_values in (("shapes only", False), ("shapes and values", True)):
        results = list(verdicts(cases, estimator, with_values))
        print(f"{len(cases)} cases, {title}: {dict(Counter(kind for _, kind, _ in results))}")
        for name, kind, detail in results:
            faults += kind in FAULTS
            if kind in FAULTS or (arguments.verbose and kind == "marked"):
                print(f"  {name}: {kind}: {detail}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
