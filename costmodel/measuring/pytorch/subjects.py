"""A graph or a module, made ready for PyTorch to run and for its profiler to tell the parts apart."""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from costmodel.common.errors import GraphError
from costmodel.estimator.sources import checked_graph_of, load
from costmodel.frontends.onnx_writer import to_onnx
from costmodel.frontends.pytorch.borrowing import Arguments, borrowed, map_tensors, unwrapped
from costmodel.frontends.pytorch.reader import from_torch
from costmodel.ir.step import Value
from costmodel.ir.tensor import Array, Shape
from costmodel.measuring.pytorch.bench import Bench, Task
from costmodel.measuring.pytorch.graph_runner import EagerGraph
from costmodel.measuring.runnable_model import Analysis
from costmodel.measuring.tensor_values import RandomValues
from costmodel.measuring.this_machine import check_room
from costmodel.passes.precision import in_one_type
from costmodel.profiles.differences import ModelFacts, model_facts

_ROOT = "(root)"
_GRAPH_NOTE = "The graph ran as the calls that a module would make, on made-up weights, without its Python."


class Part(NamedTuple):
    nodes: tuple[str, ...]
    module: str


@dataclass
class Subject:
    name: str
    run: Task
    #: The same work, with a profiler span round each part.
    run_labelled: Task
    #: Given the labels of the spans that had kernels, what each stands for.
    parts: Callable[[Set[str]], Mapping[str, Part]]
    runtime: str = "pytorch"
    notes: tuple[str, ...] = ()
    #: Reasons why the run may not be the one that the user has in mind.
    doubts: tuple[str, ...] = ()
    dims: dict[str, int] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    facts: ModelFacts | None = None


def graph_subject(source: Any, bench: Bench, seed: int, binding: Mapping[str, Any]) -> Subject:
    graph = load(source)
    analysis = Analysis(checked_graph_of(graph), dict(binding))
    if not bench.on_gpu:
        check_room(analysis.ideal(dtype=bench.dtype))
    program = in_one_type(analysis.program(), bench.float_type)
    shapes = {name: value.tensor.shape for name, value in program.values.items()}
    random_values = RandomValues(to_onnx(graph, shapes).graph, shapes, seed)

    def supply(value: Value) -> Array:
        return random_values.draw(
            value.name, value.tensor.dtype, value.tensor.shape, not value.tensor.constant
        )

    eager = EagerGraph(program, bench, supply)
    parts = {
        each.steps[0].name: Part(tuple(step.name for step in each.steps), each.steps[0].module)
        for each in eager.instructions
    }
    guesses = dict.fromkeys(guess for value in program.values.values() for guess in value.guesses)
    return Subject(
        program.name,
        bench.autocasting(eager.run),
        bench.autocasting(partial(eager.run_labelled, bench.torch.profiler.record_function)),
        lambda labels: parts,
        notes=(_GRAPH_NOTE,),
        doubts=tuple(f"The run rests on a guess: {guess.detail}. Give {guess.fix}." for guess in guesses),
        dims=dict(program.dims),
        shapes=shapes,
        facts=model_facts(analysis.ideal()),
    )


@contextmanager
def module_subject(module: Any, call: Arguments, bench: Bench, seed: int) -> Iterator[Subject]:
    eager = unwrapped(module)
    doubts: tuple[str, ...] = ()
    try:
        graph = from_torch(eager, *call)
        nodes = {name: data.get("module", "") for name, data in graph.nodes(data=True) if "inputs" in data}
    except GraphError as error:
        nodes, doubts = {}, (f"Kernels name their module but no nodes. {error}",)
    random = bench.torch.Generator(bench.device).manual_seed(seed)

    def placed(tensor: Any) -> Any:
        return bench.place(_made_up(tensor, bench, random) if tensor.is_meta else tensor)

    args, kwargs = map_tensors(placed, call)
    run = bench.autocasting(lambda: module(*args, **kwargs))

    def run_labelled() -> None:
        label = bench.torch.profiler.record_function
        # Hooks would make a compiled module compile again.
        with label(_ROOT), _labelling(bench.torch, module) if module is eager else nullcontext():
            run()

    runtime = "pytorch" if module is eager else "pytorch-compile"
    with borrowed(eager, placed):
        yield Subject(type(eager).__name__, run, run_labelled, partial(_parts, nodes), runtime, (), doubts)


def _parts(modules_by_node: Mapping[str, str], labels: Set[str]) -> dict[str, Part]:
    """A node whose module launched nothing, as inside a fused layer, belongs to the nearest one that did."""
    nodes: dict[str, list[str]] = {label: [] for label in labels - {_ROOT, ""}}
    for node, path in modules_by_node.items():
        while path and path not in labels:
            path = path.rpartition(".")[0]
        nodes.setdefault(path, []).append(node)
    return {path or _ROOT: Part(tuple(names), path) for path, names in nodes.items()}


def _made_up(tensor: Any, bench: Bench, random: Any) -> Any:
    """For a meta tensor: zeros as indices, and floats that keep a signal's size from layer to layer."""
    made = bench.torch.zeros_like(tensor, device=bench.device)
    if made.dtype == bench.torch.bool:
        return ~made
    if not made.is_floating_point() or not made.numel():
        return made
    if made.dim() < 2:
        return made.uniform_(0.9, 1.1, generator=random)
    return made.normal_(0, made[0].numel() ** -0.5, generator=random)


@contextmanager
def _labelling(torch: Any, module: Any) -> Iterator[None]:
    """Each submodule's calls run inside a span named by its path.

    The hooks are global, because a Transformer layer leaves its fused path if it has any of its own.
    """
    paths = {id(part): path for path, part in module.named_modules() if path}
    open_spans: list[Any] = []

    def enter(part: Any, *_: Any) -> None:
        if id(part) in paths:
            open_spans.append(torch.profiler.record_function(paths[id(part)]).__enter__())

    def leave(part: Any, *_: Any) -> None:
        if id(part) in paths:
            open_spans.pop().__exit__(None, None, None)

    hooks = torch.nn.modules.module
    with ExitStack() as undo:
        undo.enter_context(hooks.register_module_forward_pre_hook(enter))
        undo.enter_context(hooks.register_module_forward_hook(leave, always_call=True))
        yield
