"""What the name that a runtime gave a kernel says about its nodes and its op."""

import re
from collections.abc import Iterator

import onnx

from costmodel.estimator.kernel_tables import UNKNOWN_OP

#: Ops whose events hold those of their subgraphs.
SUBGRAPH_OPS = (
    "If",
    "Loop",
    "Scan",
    "SequenceMap",
    "BeamSearch",
    "GreedySearch",
    "Sampling",
    "WhisperBeamSearch",
)
#: What onnxruntime's optimisers put after or before the name that they started from.
_SUFFIX = re.compile(
    r"(_token_\d+|_nchwc|_nhwc|_bn|_mul|_quant|_FusedMatMulAndScale|_transformed|/\w+(Fusion|Transformer)/?)$"
)
_PREFIX = re.compile(r"^(fused |_if_(then|else)_branch_|_inlfunc_)")
#: Ops that one tool's profile may report where another reports the family's first name.
_FAMILIES = (
    "conv conv1d conv2d conv3d convolution depthwiseconv2d fusedconv nhwcfusedconv convinteger qlinearconv",
    "convtranspose convtranspose1d convtranspose2d convtranspose3d deconv2d deconvolution",
    "matmul gemm linear addmm mm bmm baddbmm fullyconnected matrixmultiply fusedmatmul fusedgemm"
    " matmulinteger matmulintegertofloat dynamicquantizematmul qlinearmatmul qgemm",
    "pool pooling maxpool maxpool1d maxpool2d maxpool3d averagepool avgpool1d avgpool2d avgpool3d"
    " globalaveragepool globalmaxpool adaptiveavgpool1d adaptiveavgpool2d adaptivemaxpool2d",
    "batchnormalization batchnorm nativebatchnorm",
    "layernormalization layernorm nativelayernorm",
    "groupnormalization groupnorm",
    "instancenormalization instancenorm",
    "rmsnormalization rmsnorm simplifiedlayernormalization",
    "attention scaleddotproductattention multiheadattention",
    "add biasadd",
    "clip clamp hardtanh relu6",
    "swish silu quickgelu",
    "concat cat",
    "gather embedding indexselect",
    "reducemean mean",
    "reducesum sum",
    "resize upsample upsamplenearest2d upsamplebilinear2d resizebilinear resizenearestneighbor",
    "pad padding constantpadnd",
    "cast to tocopy",
    "reshape view flatten squeeze unsqueeze",
    "transpose permute t",
)
#: The families whose kernels do most of a model's arithmetic.
HEAVY_FAMILIES = ("conv", "matmul")
#: Only this much of a name's end is searched, so that a long one takes no longer.
_LONGEST_NAME = 500
_FAMILY_OF = {op: members.split()[0] for members in _FAMILIES for op in members.split()}


def stems(name: str) -> Iterator[str]:
    """`name`, then what is left as each decoration comes off."""
    while name:
        yield name
        if len(name) > _LONGEST_NAME:
            return
        shorter = _PREFIX.sub("", name, count=1)
        shorter = _SUFFIX.sub("", name, count=1) if shorter == name else shorter
        if shorter == name:
            return
        name = shorter


def fused_names(name: str) -> tuple[str, ...]:
    """The nodes that a TensorRT layer is named after: `a + b`, `a || b` and `PWN(a, PWN(b))`."""
    if "PWN(" in name:
        name = name.replace("PWN(", "").replace(")", "").replace(", ", " + ")
    return tuple(part.strip() for part in re.split(r" \+ | \|\| ", name))


def op_in(name: str) -> str:
    """The op in a name such as `Conv_3` or `/layer1/conv1/Conv`, as exporters write them."""
    last = fused_names(name)[0].rpartition("/")[2][-_LONGEST_NAME:]
    last = re.sub(r"^(\d+_+)+", "", last[::-1])[::-1]  # Backwards, as a search for an ending is quadratic.
    return last if last.isascii() and (onnx.defs.has(last) or _plain(last) in _FAMILY_OF) else UNKNOWN_OP


def family(op: str) -> str:
    """One name for `Conv`, `aten::conv2d` and `DepthwiseConv2d`."""
    return _FAMILY_OF.get(_plain(op), _plain(op)) or UNKNOWN_OP


def _plain(op: str) -> str:
    return re.sub(r"^(\w+::|(\w+\.)+(?=[A-Z]))|_", "", op).lower()
