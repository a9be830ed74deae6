"""What is not arithmetic on tensors: loops, opaque work, text and encoded images."""

from costmodel.ir.node import Node
from costmodel.ir.tensor import Tensor, tensor
from costmodel.ir.work import Gemm, Kind, Trait, Work
from costmodel.ops.counting import Ops, contrib, rough, work
from costmodel.ops.rules import rule, shape_rule

#: These hold a decoder as a subgraph, and run it for each new token.
GENERATION_OPS = contrib("BeamSearch GreedySearch Sampling WhisperBeamSearch")


def with_traffic(base: Work, read: int, written: int) -> Work:
    """Totals that belong to no single operand, held in the first positions."""
    reads, writes = (read, *(0 for _ in base.reads[1:])), (written, *(0 for _ in base.writes[1:]))
    return base._replace(reads=reads, writes=writes, weight_bytes=0)


@rule("If", "Loop", "Scan", "SequenceMap", *GENERATION_OPS)
def control_flow(node: Node) -> Work:
    """The body is priced apart; this is the copying of each trip's results into the stacked outputs."""
    stacked = node.attrs.get("stacked_bytes", 0)
    return with_traffic(work(node, Kind.COPY), stacked, stacked)


def stated_work(node: Node, macs: int, flops: int, total_bytes: int | None, dtype: str | None) -> Work:
    """Amounts that the user gave. They say nothing of the shapes of any product."""
    gemms = (Gemm(1, 1, macs),) if macs else ()
    stated = work(node, Kind.OTHER, Ops(flops - 2 * macs), gemms=gemms, traits=[Trait.OPAQUE])
    stated = stated._replace(dtype=dtype or stated.dtype)
    if total_bytes is None:
        return stated
    written = min(total_bytes, sum(stated.writes))
    return with_traffic(stated, total_bytes - written, written)


@shape_rule("Opaque")
def opaque_shapes(node: Node) -> list[Tensor]:
    if "shape" in node.attrs:
        return [tensor(node.attrs["dtype"], node.attrs["shape"])]
    return [tensor("uint8", (node.attrs["output_bytes"],))]


@rule("Opaque")
def opaque(node: Node) -> Work:
    macs, flops, total_bytes = (node.attrs.get(amount, 0) for amount in ("macs", "flops", "bytes"))
    return stated_work(node, macs, flops, total_bytes, node.attrs.get("dtype", "float32"))


@rule("StringConcat", "StringNormalizer", "StringSplit", "RegexFullMatch", "TfIdfVectorizer", "ImageDecoder")
def by_content(node: Node) -> Work:
    elements = max(node.input(0).size, node.outputs[0].size)
    caveats = rough(node, "is counted at one operation an element, as its work follows the content")
    return work(node, Kind.OTHER, Ops(elements), elements=elements, caveats=caveats)
