"""Small models, and a round-number device whose links cost nothing unless a test slows them."""

from functools import cache

from costmodel import Estimator, Parallel, Training, zoo
from costmodel.estimator.sources import checked_graph_of
from tests.builders import Graph, round_device

LAYERS, WIDTH, LENGTH = 8, 512, 128
LAYER_PARAMETERS = WIDTH * WIDTH
LLAMA = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "vocab_size": 512,
    "max_position_embeddings": 1024,
}
#: So slow that a link's latency is nothing beside a layer.
IDEAL = round_device(
    peak_tflops={"float32": 1e-4, "bfloat16": 1e-4}, memory_bandwidth_gb_s=1e6, memory_gib=80, link_gb_s=1e6
)
_ESTIMATOR = Estimator(IDEAL)


@cache
def tower(width=WIDTH):
    """Equal layers, with a small parameter before them so that the first has an input's gradient too."""
    g = Graph()
    x = g.op("shifted", "Add", g.input("x", "batch", LENGTH, width), g.weight("shift", width))
    for i in range(LAYERS):
        product = g.op(f"product{i}", "MatMul", x, g.weight(f"layers.{i}.weight", width, width))
        x = g.op(f"y{i}", "Add", x, product)
    return checked_graph_of(g)


@cache
def llama(seq=256, **changes):
    return checked_graph_of(zoo.causal_lm(LLAMA | changes, seq=seq))


def mixtral():
    return llama(model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)


def step(graph, device=IDEAL, batch=16, training=None, runtime=None, dtype="bfloat16", **layout):
    return _ESTIMATOR.on(device).estimate(
        graph,
        batch=batch,
        dtype=dtype,
        runtime=runtime,
        training=training or Training(micro_batch=1),
        parallel=Parallel(**layout) if layout else None,
    )
