"""Ops that run channels-last, between Transposes that then mostly cancel."""

from costmodel.ir.node import MICROSOFT, op_names
from costmodel.ir.program import Program
from costmodel.ir.step import derived
from costmodel.runtimes.onnxruntime.duplicates import merge_duplicates
from costmodel.runtimes.onnxruntime.permutations import channels_last, inverse, permuted
from costmodel.runtimes.onnxruntime.providers import Provider
from costmodel.runtimes.onnxruntime.transposes import push_transposes

#: Each op with the type that it takes on.
_ON_CPU = {"QLinearConv": f"{MICROSOFT}QLinearConv"}
_ON_CUDA = {
    kind: kind
    for kind in sorted(
        op_names("AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool GlobalMaxPool MaxPool")
    )
}


def use_channels_last(program: Program, provider: Provider) -> None:
    """The CPU provider always does so for integer convolutions, the CUDA provider for images on request."""
    types = _ON_CUDA if provider.cuda else _ON_CPU
    steps = [
        step
        for step in program.steps_of(*types)
        if len(step.outputs) == 1 and len(step.output.tensor.shape) > 2
    ]
    for step in steps:
        source, result = step.input(0), step.output
        perm = channels_last(len(result.tensor.shape))
        before, after = (derived(v, "nhwc", permuted(v.tensor.shape, perm)) for v in (source, result))
        attrs = {**step.attrs, "channels_last": 1}
        moved = program.fuse([step], types[step.op], [before, *step.inputs[1:]], attrs, outputs=[after])
        if not source.tensor.constant:
            program.add(moved, "Transpose", f"{before.name}/Transpose", [source], [before], {"perm": perm})
        program.add(moved, "Transpose", f"{after.name}/Transpose", [after], [result], {"perm": inverse(perm)})
    if steps:
        push_transposes(program)
        merge_duplicates(program, "Transpose")
