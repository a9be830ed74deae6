import pytest

import costmodel
from costmodel.ir.patterns import Constant, Either, Pattern, Through, match
from costmodel.ir.step import Role, derived
from tests.builders import ROUND, Graph


def bound():
    g = Graph()
    product = g.op("product", "MatMul", g.input("x", 4, 8), g.weight("w", 8, 8))
    g.op("y", "Mul", g.constant("half", 0.5), g.op("same", "Identity", g.op("relu", "Relu", product)))
    return costmodel.Estimator(ROUND).program(g)


def named(program, name):
    return next(step for step in program.steps if step.name == name)


def test_a_shared_program_cannot_be_edited():
    program = bound()
    with pytest.raises(AssertionError, match="fork it"):
        program.set_attrs(named(program, "relu"), {"alpha": 1})


def test_editing_a_fork_leaves_the_original_as_it_was():
    program = bound()
    fork = program.fork()
    assert fork.bypass(named(fork, "same"), fork.values["relu"])
    assert [step.name for step in fork.steps] == ["product", "relu", "y"]
    assert [step.name for step in fork.readers(fork.values["relu"])] == ["y"]
    assert [step.name for step in program.readers(program.values["relu"])] == ["same"]


def test_a_fused_step_keeps_the_nodes_that_it_stands_for():
    program = bound()
    region = program.region(program.steps, program.kept)
    product, relu = named(region, "product"), named(region, "relu")
    fused = region.fuse([product, relu], "com.microsoft.FusedGemm", product.inputs, {"activation": "Relu"})
    region.bypass(named(region, "same"), fused.output)
    assert fused.sources() == tuple(program.steps[:3])
    assert (fused.node.op, fused.node.domain, fused.node.output_shapes) == (
        "FusedGemm",
        "com.microsoft",
        ((4, 8),),
    )


def test_an_added_step_runs_before_its_reader():
    fork = bound().fork()
    product = named(fork, "product")
    copy = derived(product.input(0), "copy")
    fork.add(product, "Identity", "copy", [product.input(0)], [copy])
    fork.set_input(product, 0, copy)
    assert [step.name for step in fork.freeze().steps[:2]] == ["copy", "product"]


def test_a_weight_has_a_role_and_readers():
    program = bound()
    assert [program.values[name].role for name in ("x", "w", "half")] == [
        Role.ACTIVATION,
        Role.PARAMETER,
        Role.CONSTANT,
    ]
    assert program.readers(program.values["w"]) == [named(program, "product")]


@pytest.mark.parametrize(
    ("pattern", "steps"),
    [
        (Pattern("Mul", "any", 0.5), ["y"]),
        (Pattern("Mul", "any", 0.5, in_order=True), None),
        (Pattern("Mul", "any", 0.25), None),
        (Pattern("Mul", "same", "same"), None),
        (Pattern("Mul", Either(Pattern("Tanh"), Pattern("Identity")), Constant(single=True)), ["same", "y"]),
        (
            Pattern("Mul", Through({"Identity", "Relu"}, Pattern("MatMul")), 0.5),
            ["product", "relu", "same", "y"],
        ),
        (Pattern("Mul", Through({"Identity"}, Pattern("MatMul")), 0.5), None),
    ],
)
def test_patterns(pattern, steps):
    program = bound()
    found = match(program, named(program, "y"), pattern)
    assert (found and [step.name for step in found.steps]) == steps


def test_a_match_is_closed_unless_told_otherwise():
    program = bound()
    region = program.region(program.steps, {*program.kept, program.values["same"]})
    pattern = Pattern("Mul", Pattern("Identity"), 0.5)
    assert match(region, named(region, "y"), pattern) is None
    assert match(region, named(region, "y"), pattern, closed=False)
