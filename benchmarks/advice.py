"""Whether `advise` finds faults that are planted in real graphs, and whether its rows can be repeated.

    python benchmarks/advice.py GRAPHS_FOLDER

The folder holds vit_small_patch16_224.onnx, bert_large.onnx and gpt2_large.onnx, or other transformers named
with --models, as PyTorch's exporter writes them.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import costmodel

MODELS = ("vit_small_patch16_224", "bert_large", "gpt2_large")
SETTINGS = (
    ("l4", {"batch": 8}),
    ("a100-sxm4-80gb", {"batch": 8, "dtype": "float16"}),
    ("h100-sxm", {"batch": 8, "dtype": "float16", "runtime": "tensorrt"}),
    ("epyc-7742", {"batch": 1}),
)


def odd_size(model):
    """The MLPs' hidden size becomes 1,001, in every stored tensor and shape that has it."""
    hidden = max(size for t in model.graph.initializer if len(t.dims) == 1 for size in t.dims)
    for stored in model.graph.initializer:
        if hidden in stored.dims:
            stored.dims[:] = [1001 if size == hidden else size for size in stored.dims]
            stored.ClearField("raw_data")
            stored.data_location = onnx.TensorProto.EXTERNAL
        elif stored.data_type == onnx.TensorProto.INT64 and stored.raw_data:
            values = numpy_helper.to_array(stored)
            stored.CopyFrom(numpy_helper.from_array(np.where(values == hidden, 1001, values), stored.name))
    return lambda row: row.kind == "size" and "1,001" in row.change


def capped_scores(model):
    """A Tanh on the scores of every attention, which is written out where it was one operator."""
    nodes = []
    for node in model.graph.node:
        name = node.name
        if node.op_type == "Attention":
            query, key, value = node.input[:3]
            nodes += [
                helper.make_node("Transpose", [key], [f"{name}.k"], f"{name}.k", perm=[0, 1, 3, 2]),
                helper.make_node("MatMul", [query, f"{name}.k"], [f"{name}.s"], f"{name}.s"),
                helper.make_node("Tanh", [f"{name}.s"], [f"{name}.c"], f"{name}.cap"),
                helper.make_node("Softmax", [f"{name}.c"], [f"{name}.p"], f"{name}.p", axis=-1),
                helper.make_node("MatMul", [f"{name}.p", value], node.output[:1], name),
            ]
            continue
        if node.op_type == "Softmax":
            nodes.append(helper.make_node("Tanh", node.input, [f"{name}.c"], f"{name}.cap"))
            node.input[0] = f"{name}.c"
        nodes.append(node)
    replace_nodes(model, nodes)
    return lambda row: row.kind == "attention" and "Tanh" in row.why


def round_trip(model):
    """One norm's result is transposed, passed through a Relu, and transposed back."""
    nodes = list(model.graph.node)
    place = [index for index, node in enumerate(nodes) if node.op_type == "LayerNormalization"][2]
    result, nodes[place].output[0] = nodes[place].output[0], "normed"
    nodes[place + 1 : place + 1] = [
        helper.make_node("Transpose", ["normed"], ["there"], "planted", perm=[0, 2, 1]),
        helper.make_node("Relu", ["there"], ["clipped"], "clip"),
        helper.make_node("Transpose", ["clipped"], [result], "planted_back", perm=[0, 2, 1]),
    ]
    replace_nodes(model, nodes)
    return lambda row: row.kind == "transpose" and "planted" in row.nodes


def replace_nodes(model, nodes):
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del model.graph.node[:]
    model.graph.node.extend(copies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    found = noted = cases = repeated = rows = false_alarms = 0
    seconds = []
    for name in arguments.models:
        for plant in (odd_size, capped_scores, round_trip):
            model = onnx.load(arguments.folder / f"{name}.onnx", load_external_data=False)
            del model.graph.value_info[:]
            clean = costmodel.load(model)
            is_it = plant(model)
            graph, gains = costmodel.load(model), []
            for device, options in SETTINGS:
                start = time.process_time()
                advice = costmodel.advise(graph, device, **options)
                seconds.append(time.process_time() - start)
                hit = next(filter(is_it, advice.rows), None)
                is_noted = any("Tanh" in note or "1001" in note for note in advice.notes)
                gains.append(f"{hit.speedup:.3f}x" if hit else "noted" if is_noted else "missed")
                noted += not hit and is_noted
                found, cases = found + bool(hit), cases + 1
                for row in advice.rows if device == SETTINGS[1][0] else filter(is_it, advice.rows):
                    repeated += costmodel.estimate(graph, device, **row.options).latency_s == row.latency_s
                    rows += 1
            false_alarms += any(map(is_it, costmodel.advise(clean, SETTINGS[1][0], **SETTINGS[1][1]).rows))
            print(f"{name:24}{plant.__name__:15}", *gains, flush=True)
    print(f"Found {found} of {cases} planted faults; {false_alarms} false alarms on the graphs as they were.")
    print(f"{noted} more are named in a note, because mending them would lose time.")
    print(f"{repeated} of {rows} rows' options gave exactly their latency in a fresh estimate.")
    print(f"advise took {np.median(seconds):.1f} s of CPU at the median, and {max(seconds):.1f} s at most.")


if __name__ == "__main__":
    main()
