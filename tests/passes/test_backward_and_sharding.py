"""The hardest clients of an editable Program, on an MLP whose counts can be checked by hand."""

from collections import Counter
from functools import partial

import pytest

import costmodel
from costmodel import CostModelError
from costmodel.ir.step import Phase, Role, Sharding
from costmodel.passes.backward import add_backward
from costmodel.passes.sharding import split_tensors
from tests.builders import ROUND, Graph

ROWS, WIDTH, HIDDEN = 2 * 512, 64, 256
PRODUCT = ROWS * WIDTH * HIDDEN
in_two = partial(split_tensors, ranks=2)


def mlp(activation="Relu", blocks=1):
    g = Graph()
    x = g.input("x", 2, 512, WIDTH)
    for i in range(blocks):
        up = g.op(f"up{i}", "MatMul", x, g.weight(f"w_up{i}", WIDTH, HIDDEN))
        hidden = g.op(f"act{i}", activation, g.op(f"biased{i}", "Add", up, g.weight(f"b{i}", HIDDEN)))
        x = g.op(f"y{i}", "Add", x, g.op(f"down{i}", "MatMul", hidden, g.weight(f"w_down{i}", HIDDEN, WIDTH)))
    return g


def passed(graph, *passes):
    program = costmodel.Estimator(ROUND).program(graph).fork()
    for one in passes:
        one(program)
    return program.freeze()


def priced(graph, *passes, device=ROUND, **options):
    """The rest of the engine takes the edited program as it would any other."""
    estimator, program = costmodel.Estimator(device, **options), passed(graph, *passes)
    estimator._bind = lambda *_: program
    return estimator.estimate(graph)


def test_each_parameter_gets_a_gradient_of_its_own_shape():
    program = costmodel.Estimator(ROUND).program(mlp()).fork()
    gradients = add_backward(program)
    assert {weight.name: value.tensor.shape for weight, value in gradients.items()} == {
        "w_up0": (WIDTH, HIDDEN),
        "b0": (HIDDEN,),
        "w_down0": (HIDDEN, WIDTH),
    }
    assert {value.role for value in gradients.values()} == {Role.GRADIENT}
    phases = [step.phase for step in program.steps]
    assert phases == [Phase.FORWARD] * 5 + [Phase.BACKWARD] * (len(phases) - 5)


@pytest.mark.parametrize("runtime", ["plain", "pytorch", "pytorch-compile", "onnxruntime"])
def test_a_product_has_two_gradients_unless_its_input_needs_none(runtime):
    est = priced(mlp(blocks=2), add_backward, device="l4", runtime=runtime, dtype="float16")
    assert est.macs == est.kernels.macs.sum() == (3 * 4 - 1) * PRODUCT
    assert not est.inaccurate_nodes


def test_saved_activations_make_memory_grow_with_depth():
    def activation_bytes(blocks, *passes):
        return priced(mlp(blocks=blocks), *passes, device="l4").memory.activation_bytes["l4"]

    assert activation_bytes(9) == activation_bytes(8)
    # Each block saves its input and its activation's result.
    assert activation_bytes(9, add_backward) - activation_bytes(8, add_backward) >= 4 * ROWS * (
        WIDTH + HIDDEN
    )


def test_an_operator_without_a_gradient_rule_is_named():
    with pytest.raises(CostModelError, match="'act0': Celu has no gradient rule"):
        passed(mlp("Celu"), add_backward)


def test_a_two_way_split_halves_the_products_and_joins_them_once():
    program = passed(mlp(), in_two)
    assert {value.name: (value.tensor.shape, value.sharding) for value in program.weights} == {
        "w_up0": ((WIDTH, HIDDEN // 2), Sharding(2, 1)),
        "b0": ((HIDDEN // 2,), Sharding(2, 0)),
        "w_down0": ((HIDDEN // 2, WIDTH), Sharding(2, 0)),
    }
    assert [step.op_name for step in program.steps] == [
        "Share",
        "MatMul",
        "Add",
        "Relu",
        "MatMul",
        "AllReduce",
        "Add",
    ]
    whole, half = priced(mlp()), priced(mlp(), in_two)
    assert (2 * half.macs, 2 * half.weight_bytes) == (whole.macs, whole.weight_bytes)


def test_a_split_block_also_joins_its_inputs_gradient():
    program = passed(mlp(blocks=2), in_two, add_backward)
    joins = Counter(step.phase for step in program.steps if step.op_name == "AllReduce")
    assert joins == {Phase.FORWARD: 2, Phase.BACKWARD: 1}
    assert 2 * priced(mlp(blocks=2), in_two, add_backward).macs == (3 * 4 - 1) * PRODUCT


@pytest.mark.parametrize(
    ("graph", "ranks", "cause"),
    [
        (mlp("Softmax"), 2, "'act0': tensor parallelism cannot split this Softmax"),
        (mlp(), 3, "3 ranks do not divide"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(graph, ranks, cause):
    with pytest.raises(CostModelError, match=cause):
        passed(graph, partial(split_tensors, ranks=ranks))
