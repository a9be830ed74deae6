"""Zeros that a Pad puts round an image become the padding of the convolution or pool that reads it."""

from costmodel.ir.program import Program, rewrite
from costmodel.ir.step import Step, scalar


@rewrite("Conv", "AveragePool", needs="Pad")
def fold_padding(program: Program, step: Step) -> None:
    while (pad := program.private_producer(step.inputs[0], "Pad")) and _takes_padding(step):
        spatial = _spatial_zeros(pad)
        if spatial is None:
            return
        own = step.attrs.get("pads", (0,) * len(spatial))
        program.set_attrs(step, {"pads": tuple(map(sum, zip(spatial, own, strict=True)))})
        program.set_input(step, 0, pad.input(0))
        program.remove(pad, step)


def _spatial_zeros(pad: Step) -> tuple[int, ...] | None:
    """The Pad as a convolution's `pads`, if it only puts zeros around the image."""
    pads, rank = pad.ints(1, "pads"), len(pad.output.tensor.shape)
    fill = scalar(pad.inputs[2]) if pad.optional(2) else pad.attrs.get("value", 0)
    if pad.attrs.get("mode", "constant") != "constant" or fill != 0 or not pads or len(pads) != 2 * rank:
        return None
    return None if min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]) else pads[2:rank] + pads[rank + 2 :]


def _takes_padding(step: Step) -> bool:
    if step.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return False
    return step.op != "AveragePool" or bool(
        step.attrs.get("count_include_pad") or not any(step.attrs.get("pads", ()))
    )
