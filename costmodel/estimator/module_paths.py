"""The module that each node belongs to, as a dotted path."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from costmodel.estimator.weights import stored_behind
from costmodel.ir.program import Program
from costmodel.ir.step import Step, Value

#: Work of its own, which is never the tail of the layer before it as an activation is.
_PRODUCTS = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "MatMulNBits", "MatMulInteger")


def modules_of(program: Program) -> dict[str, str]:
    """From the exporter's metadata, else the node's name scopes, else the names of its weights."""
    steps = [step for step in program.steps if not step.inserted]
    modules = {step.name: step.module or scope_of(step.name) for step in steps}
    running = [step for step in steps if not step.folded]
    if 2 * sum(bool(modules[step.name]) for step in running) >= len(running):
        return modules | dict(_between_scopes(program, running, modules))
    owners = _owners(program, running)
    owners.update((step, modules[step.name]) for step in running if modules[step.name])
    return modules | dict(_spread(program, owners))


def with_modules(program: Program) -> Program:
    """A fork in which every step names its module, so that a pass can tell the layers apart."""
    fork, modules = program.fork(), modules_of(program)
    for step in fork.steps:
        step.module = modules.get(step.name, step.module)
    return fork


def scope_of(name: str) -> str:
    """`/layer1/layer1.0/conv1/Conv` is in `layer1.0.conv1`: exporters repeat a container's name."""
    parts: list[str] = []
    for part in filter(None, name.split("/")[:-1]):
        while parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def _between_scopes(
    program: Program, running: Sequence[Step], modules: dict[str, str]
) -> Iterator[tuple[str, str]]:
    """A scripted function's nodes have no scope, not even the top one. They lie in the module around them."""
    if 2 * sum(step.name.startswith("/") for step in running) < len(running):
        return
    around: dict[Step, set[str]] = {s: set() for s in running if not (modules[s.name] or "/" in s.name)}
    edges = [
        (source, step)
        for step in running
        for value in step.inputs
        if value and not value.tensor.constant and (source := program.producer(value))
    ]
    for source, step in [*edges, *((b, a) for a, b in reversed(edges))]:
        if step in around:
            around[step] |= around.get(source, {modules.get(source.name, "")})
    yield from ((step.name, _common(list(found))) for step, found in around.items())


def _owners(program: Program, running: Sequence[Step]) -> dict[Step, str]:
    """For each step that reads weights, the module in their names; "" where they are anonymous."""
    stored = set(program.weights)
    owners: dict[Step, str] = {}
    for step in running:
        weights = _weights_of(program, step, stored)
        if names := [weight.name for weight in weights]:
            owners[step] = max(_parent(name.strip("/").replace("/", ".")) for name in names)
    # Exporters rename a linear layer's transposed weight, but its bias keeps the layer's name.
    for step, owner in owners.items():
        for value in step.inputs if owner and step.op == "Add" else ():
            if (product := program.producer(value, "MatMul")) and owners.get(product) == "":
                owners[product] = owner
    return owners


def _weights_of(program: Program, step: Step, stored: set[Value]) -> Iterator[Value]:
    """A table that many steps draw on, such as rotary angles, is no step's own. A tied weight is."""
    pending = [value for value in step.inputs if value and value.tensor.constant]
    yield from stored.intersection(pending)
    if step.op in _PRODUCTS:
        yield from stored_behind(program, pending, stored, set())
        return
    while pending:
        if program.uses(value := pending.pop()) == 1:
            if value in stored:
                yield value
            elif (source := program.producer(value)) and source.op not in ("Shape", "Size"):
                pending += filter(None, source.inputs)


def _spread(program: Program, owners: dict[Step, str]) -> Iterator[tuple[str, str]]:
    """A step without an owner stays in its operand's module, or in the module where its operands meet."""
    #: For each activation: the place and the owner of the last owned step behind it, and its own module.
    behind: dict[Value, tuple[int, str, str]] = {}
    holders = set(map(_parent, owners.values()))
    # A numbered module is a layer, which may well hold more than the step that reads its weights.
    leaves = {owner for owner in set(owners.values()) - holders if not owner.rpartition(".")[2].isdigit()}
    for place, step in enumerate(program.steps):
        operands = sorted({behind[value] for value in step.inputs if value in behind}, reverse=True)
        if owner := owners.get(step):
            found = (place, owner, owner)
        elif len({operand[1] for operand in operands}) > 1:
            found = (*operands[0][:2], _meeting([operand[1] for operand in operands]))
        elif operands:
            found = operands[0]
        else:
            continue
        if step.op in (*_PRODUCTS, "Attention") and not owner and found[2] in leaves:
            found = (*found[:2], _parent(found[2]))
        behind.update(dict.fromkeys(step.outputs, found))
        if not step.inserted:
            yield step.name, found[2]


def _meeting(owners: Sequence[str]) -> str:
    """The block that holds all the branches, if one ends in it; else the block of the first, the latest."""
    common, parents = _common(owners), [_parent(owner) for owner in owners]
    # The first layer's skip connection comes from outside the layers, and yet belongs to it.
    ends_in_a_layer = any(part.isdigit() for part in parents[0].removeprefix(common).split("."))
    return common if common and common in parents and not ends_in_a_layer else parents[0]


def _common(paths: Sequence[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
