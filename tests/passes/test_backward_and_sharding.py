"""The hardest clients of an editable Program, on an MLP whose counts can be checked by hand."""

import pytest

import costmodel
from costmodel import CostModelError
from costmodel.ir.step import Phase, Role
from costmodel.passes.backward import add_backward
from tests.builders import ROUND, Graph

ROWS, WIDTH, HIDDEN = 2 * 512, 64, 256
PRODUCT = ROWS * WIDTH * HIDDEN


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
