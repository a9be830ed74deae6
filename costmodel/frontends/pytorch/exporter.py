"""Running PyTorch's ONNX exporter so that what comes out is what eager mode runs."""

import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

from onnx.defs import OpSchema

from costmodel.common.extras import require
from costmodel.frontends.pytorch.borrowing import Arguments
from costmodel.ir.stored_tensors import may_steer
from costmodel.ir.tensor import NAMES

#: The first opset with Attention and RMSNormalization, so that neither is decomposed.
_OPSET = 23
_UNTRANSLATED = re.compile(r"No ONNX function found for <OpOverload\(op='(\w+)\.(\w+)', overload='(\w+)'\)>")


def export(module: Any, call: Arguments, dynamic_shapes: Any) -> Any:
    """An `onnx_ir.Model` without its weights' data. Raises whatever stopped the exporter."""
    torch = require("torch", "torch")
    translations: dict[Any, Callable[..., Any]] = {}
    while True:
        try:
            with _quiet(), _attention_in_four_dimensions(torch):
                exported = torch.onnx.export(
                    module,
                    call[0],
                    kwargs=call[1],
                    dynamo=True,
                    opset_version=_OPSET,
                    dynamic_shapes=dynamic_shapes,
                    custom_translation_table=translations,
                    optimize=False,
                    verbose=False,
                )
                _tidy(exported.model)
            return exported.model
        except torch.onnx.OnnxExporterError as error:
            missing = _UNTRANSLATED.search(str(root_cause(error)))
            if missing is None:
                raise
            library, name, overload = missing.groups()
            operator = getattr(getattr(getattr(torch.ops, library), name), overload)
            if operator in translations:
                raise
            translations[operator] = _custom_node(library, name, len(operator._schema.returns))


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _custom_node(library: str, name: str, results: int) -> Callable[..., Any]:
    """An operator that ONNX lacks stays one node, with the shapes that PyTorch gives it."""
    onnxscript, ir = require("onnxscript", "torch"), require("onnx_ir", "torch")

    def translate(*args: Any, **kwargs: Any) -> Any:
        listed = (
            given if isinstance(given, list | tuple) else [given] for given in (*args, *kwargs.values())
        )
        operands = [operand for given in listed for operand in given if isinstance(operand, ir.Value)]
        slots = [OpSchema.FormalParameter(f"slot{at}", f"T{at}") for at in range(len(operands) + results)]
        schema = OpSchema(
            name,
            library,
            1,
            inputs=slots[: len(operands)],
            outputs=slots[len(operands) :],
            type_constraints=[(slot.type_str, ["tensor(float)"], "") for slot in slots],
        )
        return onnxscript.values.Op(onnxscript.values.Opset(library, 1), name, schema)(*operands)

    return translate


def _attention_in_four_dimensions(torch: Any) -> Any:
    """PyTorch's attention takes any leading axes, but its exporter wants a batch and heads."""

    class Regrouping(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if function is not torch.nn.functional.scaled_dot_product_attention:
                return function(*args, **kwargs)
            leading = (args[0] if args else kwargs["query"]).shape[:-2]

            def regrouped(operand: Any) -> Any:
                if not isinstance(operand, torch.Tensor):
                    return operand
                batched = operand.expand(*leading[:-1], *(1, 1, *operand.shape)[-3:])
                return batched.reshape(-1, *batched.shape[-3:])

            if len(leading) == 2:
                return function(*args, **kwargs)
            result = function(*map(regrouped, args), **{key: regrouped(arg) for key, arg in kwargs.items()})
            return result.reshape(*leading, *result.shape[-2:])

    return Regrouping()


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and prints the traced code when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _tidy(model: Any) -> None:
    """Clear away the exporter's scaffolding, and leave the weights' data out.

    The exporter's own optimiser would also fold BatchNorm, merge repeated calls and fuse padding, none of
    which eager mode does. Meanwhile the weights are inputs, so that nothing is folded into them.
    """
    ir, graph = require("onnx_ir", "torch"), model.graph
    passes = require("onnx_ir.passes.common", "torch")
    weights = {graph.initializers.pop(name): None for name in list(graph.initializers)}
    for weight in weights:
        weights[weight], weight.const_value = weight.const_value, None
    graph.inputs.extend(weights)
    passes.InlinePass()(model)
    require("onnxscript.optimizer", "torch").fold_constants(model, onnx_shape_inference=True)
    for node in graph.all_nodes():
        bias = node.inputs[2] if node.op_type in ("Conv", "ConvTranspose") and len(node.inputs) > 2 else None
        # The exporter makes up a bias of zeros for a convolution that has none.
        if bias is not None and bias.const_value is not None and not bias.const_value.numpy().any():
            node.replace_input_with(2, None)
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.NameFixPass()(model)
    for weight, data in weights.items():
        graph.inputs.remove(weight)
        if weight.uses() or weight.is_graph_output():
            weight.const_value = _small_or_absent(ir, weight.name, data)
            graph.register_initializer(weight)


def _small_or_absent(ir: Any, name: str, data: Any) -> Any:
    has_data = data.raw.untyped_storage().device.type != "meta"
    if has_data and may_steer(NAMES[data.dtype], data.size):
        return data
    return ir.ExternalTensor("absent", 0, data.nbytes, data.dtype, shape=data.shape, name=name)
