"""One result of each kind, from a graph whose names try to be markup, formulas and syntax."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import networkx as nx

import costmodel
from costmodel import serving
from tests.serving.triton.test_ensembles import CHAIN, ensemble, model
from tests.zoo.test_zoo import CONFIG

NAMES = ['</script><img src=x onerror="alert(1)">', "=cmd|' /C calc'!A0", 'a"b\\|[x](y)\n名']
SMALL_LLM = CONFIG | {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 8}
#: A name reaches the reports of language models only through the device.
CARD = costmodel.Device(**costmodel.device("l4").to_dict() | {"name": NAMES[0]})


def awkward_graph(batch=64):
    graph = nx.DiGraph(name="<b>model</b>")
    graph.add_node("x", op="Input", shape=(batch, 256))
    for name, op in zip(NAMES, ("Relu", "Mystery<i>", "Softmax"), strict=True):
        graph.add_node(name, op=op)
    nx.add_path(graph, ["x", *NAMES])
    return graph


def _estimate():
    return costmodel.estimate(awkward_graph(), "l4")


def _profile():
    with TemporaryDirectory() as folder:
        path = Path(folder, "times.csv")
        path.write_text(f"name,time_us\n{NAMES[1]},12\nother,3\n")
        return costmodel.read_profile(path)


def _plan():
    search = {"batch_sizes": 4, "queue_delays_s": 0, "instances": 1}
    return serving.plan(awkward_graph("batch"), [CARD, "t4"], 100, 0.1, {NAMES[0]: 0.8, "t4": 0.5}, **search)


def _ensemble():
    with TemporaryDirectory() as folder:
        for name, text in {"decode": model(), "classify": model(), "whole": ensemble(*CHAIN)}.items():
            Path(folder, name, "1").mkdir(parents=True)
            Path(folder, name, "config.pbtxt").write_text(text)
        times = dict.fromkeys(("decode", "classify"), lambda size: 0.01)
        return serving.simulate_ensemble(folder, times, serving.Poisson(50, 2))


_TEXTS = {"prompt": 64, "generate": 8}
_MAKERS = {
    "estimate": _estimate,
    "profile": _profile,
    "comparison": lambda: costmodel.compare(_estimate(), _profile()),
    "sweep": lambda: costmodel.sweep({NAMES[0]: "mobilenet_v2"}, ["t4", "l4"], batch=[1, 8]),
    "advice": lambda: costmodel.advise(awkward_graph(), "l4"),
    "budget": lambda: costmodel.check_budget(_estimate(), max_latency_s=1e-9, baseline=_estimate()),
    "plan": _plan,
    "simulation": lambda: result_of("plan").simulation(),
    "ensemble_simulation": _ensemble,
    "pipeline_estimate": lambda: costmodel.estimate_pipeline(
        [costmodel.Part(awkward_graph(), 3, name=name) for name in NAMES[:2]], "l4"
    ),
    "training_plan": lambda: costmodel.plan_training(
        costmodel.zoo.causal_lm(SMALL_LLM, seq=64), costmodel.Cluster.of(CARD, 2), batch=2
    ),
    "llm_estimate": lambda: costmodel.estimate_llm(SMALL_LLM, CARD, batch=4, price=1, **_TEXTS),
    "llm_simulation": lambda: serving.simulate_llm(SMALL_LLM, CARD, serving.Poisson(20, 2), **_TEXTS),
    "llm_plan": lambda: serving.plan_llm(SMALL_LLM, CARD, rate=2, ttft_s=1, time_per_token_s=1, **_TEXTS),
}


@cache
def result_of(kind):
    return _MAKERS[kind]()
