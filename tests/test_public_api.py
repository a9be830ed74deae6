"""Programs are written against public_api.json. It may grow, but nothing in it may change."""

import inspect
import json
from pathlib import Path

import pytest
import typer

import costmodel
from costmodel import serving, zoo
from costmodel.cli.app import app
from costmodel.estimator.options import Options

PINNED = json.loads(Path(__file__).with_name("public_api.json").read_text())
#: Users receive these, and never construct them.
RESULTS = {"BatchLatency", "Comparison", "Estimate", "LargestBatch", "LlmEstimate", "ModelConfig", "Node"}
RESULTS |= {"TrainingPlan"}
RESULTS |= {"Plan", "Profile", "ReadyQueue", "Simulation", "Statistics", "Task", "CostModelError"}
RESULTS |= {"LlmPlan", "LlmSimulation"}


def parameters(function):
    """A positional parameter is pinned to its place."""
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        default = "" if p.default is p.empty else f"={p.default!r}"
        yield f"{place if p.kind is p.POSITIONAL_OR_KEYWORD else '*'}:{p.name}{default}"


def flags(name, command):
    yield name, [flag for parameter in command.params for flag in parameter.opts]
    for inner, child in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {inner}", child)


def surface():
    found = {"options": list(Options.__annotations__), **dict(flags("$", typer.main.get_command(app)))}
    for module in (costmodel, serving, zoo):
        for name in module.__all__:
            item, key = getattr(module, name), f"{module.__name__}.{name}"
            found[key] = list(parameters(item)) if callable(item) and name not in RESULTS else []
            ours = [c for c in getattr(item, "__mro__", ()) if c.__module__.startswith("costmodel")]
            members = {m for c in ours for m in (*vars(c), *vars(c).get("__annotations__", ()))}
            found[key] += sorted(f".{m}" for m in members if not m.startswith(("_", "model_")))
    return found


@pytest.mark.parametrize("name", PINNED)
def test_nothing_is_removed_or_changed(name):
    assert set(PINNED[name].split()) <= {entry.replace(" ", "") for entry in surface()[name]}


def test_every_export_is_pinned():
    assert surface().keys() == PINNED.keys()
