"""An ONNX file or model as a networkx graph."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any

import networkx as nx
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto

from costmodel.common.errors import FileError, GraphError, LimitError
from costmodel.common.files import PathLike, read_bytes
from costmodel.common.limits import MAX_MODEL_BYTES, MAX_NESTING, MAX_NODES
from costmodel.common.names import UniqueNames
from costmodel.frontends.graphml import DAMAGE, from_json
from costmodel.ir.node import qualify
from costmodel.ir.operator import OLDEST_OPSET, CallerAttribute
from costmodel.ir.stored_tensors import describe, light_copy, small_value
from costmodel.ir.tensor import NAMES

#: The key under which `save_graph` keeps what ONNX has no place for.
OWN_METADATA = "costmodel.graph"
_OTHER_FILES = (
    (b"version https://git-lfs", "a Git LFS pointer, not the model itself. Fetch it with `git lfs pull`"),
    (b"PK\x03\x04", "a zip archive or a PyTorch checkpoint. Unpack it, or use costmodel.from_torch"),
    (b"\x80", "a pickle, which is never opened. Load the module yourself and use costmodel.from_torch"),
    (b"\x1f\x8b", "gzip-compressed. Unpack it first"),
    (b"GGUF", "a GGUF file. Use `costmodel llm` with the model's config.json"),
    (b"<", "a web page, not a model. Download the raw file"),
    (b"{", "JSON, not an ONNX model. For a Hugging Face config.json use `costmodel llm`"),
)


def check_size(nodes: int, depth: int) -> None:
    """`depth` is the number of subgraphs and function calls around the innermost node."""
    if nodes > MAX_NODES:
        raise LimitError(
            f"The graph has {nodes:,} nodes, its subgraphs' included; the limit is {MAX_NODES:,}."
        )
    if depth > MAX_NESTING:
        raise LimitError(f"Subgraphs are nested more than {MAX_NESTING} deep, which is the limit.")


def read_model(path: PathLike) -> onnx.ModelProto:
    """The model without its external data, which need not exist."""
    data = read_bytes(path, MAX_MODEL_BYTES)
    if not data:
        raise FileError(f"{path} is empty. Download or export it again.")
    for start, what in _OTHER_FILES:
        if data[:64].lstrip().startswith(start):
            raise FileError(f"{path} is {what}.")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise LimitError(
                f"{path} nests subgraphs past the limit of about 32 that protobuf reads."
            ) from error
        raise FileError(
            f"{path} is truncated ({len(data):,} bytes), or is no ONNX model. Download or export it again."
        ) from error
    if not model.HasField("graph"):
        raise FileError(f"{path} holds no ONNX graph: it is truncated, or another kind of file.")
    return model


def from_onnx(source: onnx.ModelProto | PathLike) -> nx.DiGraph[str]:
    """The model as a networkx graph: symbolic dimensions kept, large weights left behind."""
    if isinstance(source, onnx.ModelProto):
        return _from_model(source, _text(source.graph.name) or "model", None)
    model = read_model(source)
    try:
        return _from_model(model, Path(source).stem, Path(source).parent)
    except GraphError as error:
        raise GraphError(f"{source}: {error}") from error


def _from_model(model: onnx.ModelProto, name: str, folder: Path | None) -> nx.DiGraph[str]:
    opsets = opsets_of(model.opset_import)
    if not opsets:
        raise GraphError("The model names no opset: it is truncated or damaged. Download or export it again.")
    if opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
        raise GraphError(
            f"Opset {opsets['']} is older than {OLDEST_OPSET}. Upgrade it with onnx.version_converter."
        )
    graph = from_graph_proto(model.graph, folder, nested=False)
    functions = {
        function_key(qualify(_domain(f.domain), _text(f.name)), _text(f.overload)): _detached(f)
        for f in model.functions
    }
    graph.graph.update(name=name, opsets=opsets, origin="onnx", functions=functions)
    for entry in model.metadata_props:
        if entry.key == OWN_METADATA:
            try:
                _restore(graph, from_json(entry.value))
            except DAMAGE as error:
                raise GraphError(
                    f"Its metadata {OWN_METADATA!r} is damaged ({error}). Save it again."
                ) from error
    return graph


def _restore(graph: nx.DiGraph[str], saved: dict[str, Any]) -> None:
    """Another tool may have edited the file since, so what is gone is passed over."""
    makers = {tensor: name for name, data in graph.nodes.items() for tensor in data["outputs"]}
    by_node = saved["nodes"] | {makers.get(tensor): data for tensor, data in saved["sources"].items()}
    for name in by_node.keys() & graph.nodes.keys():
        if graph.nodes[name]["op"] == "Opaque":
            del graph.nodes[name]["op"]
        graph.nodes[name].update(by_node[name])
    for name in saved["waits"].keys() & graph.nodes.keys():
        graph.add_edges_from((makers[tensor], name) for tensor in saved["waits"][name] if tensor in makers)
    del graph.graph["origin"]
    graph.graph.update(saved["graph"])


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def function_key(qualified_op: str, overload: str) -> str:
    return f"{qualified_op}:{overload}" if overload else qualified_op


def from_function(function: onnx.FunctionProto) -> nx.DiGraph[str]:
    body = onnx.GraphProto(
        node=function.node,
        input=[onnx.ValueInfoProto(name=_text(name)) for name in function.input],
        output=[onnx.ValueInfoProto(name=_text(name)) for name in function.output],
    )
    return from_graph_proto(body, nested=False)


def node_names(protos: Sequence[onnx.NodeProto], names: UniqueNames | None = None) -> list[str]:
    """The name that each node of one graph goes by, where the file's are missing or repeated."""
    wishes = [(_text(node.name), f"{_text(node.op_type)}_{index}") for index, node in enumerate(protos)]
    return (names or UniqueNames()).claim_all(wishes)


def from_graph_proto(
    proto: onnx.GraphProto, folder: Path | None = None, nested: bool = True, depth: int = 0
) -> nx.DiGraph[str]:
    """One graph. In a nested one, a tensor of an enclosing graph becomes a `Capture` node."""
    check_size(len(proto.node), depth)
    graph: nx.DiGraph[str] = nx.DiGraph()
    protos = list(proto.node)
    names = UniqueNames()
    unique_names = node_names(protos, names)
    producers: dict[str, str | tuple[str, int]] = {}

    def add_source(tensor_name: str, **data: Any) -> None:
        name = producers[tensor_name] = names.claim(tensor_name)
        graph.add_node(name, **data, outputs=[tensor_name])

    weights = _weights(proto, folder)
    # Old files list their initializers as inputs too.
    inputs = {_text(info.name): info for info in proto.input if info.name not in weights}
    for tensor_name, info in inputs.items():
        add_source(tensor_name, op="Input", **_declared_type(info.type))
    for tensor_name, data in weights.items():
        add_source(tensor_name, op="Weight", **data)

    described = [_describe_node(node, folder, depth) for node in protos]
    for name, data in zip(unique_names, described, strict=True):
        for index, tensor_name in enumerate(data["outputs"]):
            if tensor_name in producers:
                raise GraphError(f"Node {name!r} writes tensor {tensor_name!r}, which already exists.")
            if tensor_name:
                producers[tensor_name] = (name, index) if index else name

    def producer(tensor_name: str, reader: str) -> str:
        if tensor_name not in producers:
            if not nested:
                raise GraphError(f"{reader} needs tensor {tensor_name!r}, which nothing produces.")
            add_source(tensor_name, op="Capture")
        found = producers[tensor_name]
        return found if isinstance(found, str) else found[0]

    edges = []
    for name, data in zip(unique_names, described, strict=True):
        read = [*filter(None, data["inputs"]), *_captured(data)]
        edges += [(producer(tensor_name, f"Node {name!r}"), name) for tensor_name in read]
        data["inputs"] = [producers[tensor_name] if tensor_name else None for tensor_name in data["inputs"]]
    graph.add_nodes_from(zip(unique_names, described, strict=True))
    graph.add_edges_from(edges)

    outputs = [_text(info.name) for info in proto.output]
    wanted = {producer(tensor_name, "The graph's output") for tensor_name in outputs}
    unused = [name for name, after in graph.adjacency() if outputs and not after and name not in wanted]
    graph.graph.update(inputs=list(inputs), outputs=outputs, unused=unused)
    graph.graph["declared"] = _declared_tensors(proto, _hard_to_infer(described, weights))
    return graph


def _weights(proto: onnx.GraphProto, folder: Path | None) -> dict[str, dict[str, Any]]:
    weights: dict[str, dict[str, Any]] = {}
    for stored in proto.initializer:
        dtype, shape = describe(stored)
        data = weights[_text(stored.name)] = {"shape": shape, "dtype": dtype}
        if (value := small_value(stored, folder)) is not None:
            data["value"] = value
    for sparse in proto.sparse_initializer:
        dtype, shape = describe(_dense_header(sparse))
        weights[_text(sparse.values.name)] = {"shape": shape, "dtype": dtype}
    return weights


def _dense_header(sparse: onnx.SparseTensorProto) -> TensorProto:
    return TensorProto(data_type=sparse.values.data_type, dims=sparse.dims)


def _describe_node(node: onnx.NodeProto, folder: Path | None, depth: int) -> dict[str, Any]:
    data: dict[str, Any] = {
        "op": _text(node.op_type),
        "inputs": _tensor_names(node.input),
        "outputs": _tensor_names(node.output),
    }
    if domain := _domain(node.domain):
        data["domain"] = domain
    if node.overload:
        data["overload"] = _text(node.overload)
    data["attrs"] = {_text(a.name): attribute_value(a, folder, depth) for a in node.attribute}
    if "sparse_value" in data["attrs"]:
        data["attrs"]["value"] = data["attrs"].pop("sparse_value")
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            data["module"] = _module_path(_text(entry.value))
    return data


def _module_path(scopes: str) -> str:
    """PyTorch writes "['', 'layer1', 'layer1.0', 'add_1']": the modules, then the call."""
    modules = scopes.strip("[]").split(", ")[:-1]
    return modules[-1].strip("'\"") if modules else ""


def _tensor_names(names: Iterable[str]) -> list[str | None]:
    listed = [_text(name) or None for name in names]
    while listed and listed[-1] is None:
        listed.pop()
    return listed


def attribute_value(attribute: AttributeProto, folder: Path | None = None, depth: int = 0) -> Any:
    if attribute.ref_attr_name:
        return CallerAttribute(_text(attribute.ref_attr_name))
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.INTS:
            return tuple(attribute.ints)
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.FLOATS:
            return tuple(attribute.floats)
        case AttributeProto.STRING:
            return _text(attribute.s)
        case AttributeProto.STRINGS:
            return tuple(map(_text, attribute.strings))
        case AttributeProto.TENSOR:
            return light_copy(attribute.t, folder)
        case AttributeProto.SPARSE_TENSOR:
            return _dense_header(attribute.sparse_tensor)
        case AttributeProto.GRAPH:
            return from_graph_proto(attribute.g, folder, depth=depth + 1)
        case AttributeProto.TYPE_PROTO:
            return _detached(attribute.tp)
    raise GraphError(f"Attribute {attribute.name!r} has a type that no known operator uses.")


def _captured(data: dict[str, Any]) -> list[str]:
    bodies = [value for value in data["attrs"].values() if isinstance(value, nx.DiGraph)]
    return [node["outputs"][0] for body in bodies for node in body.nodes.values() if node["op"] == "Capture"]


def _declared_type(declared: onnx.TypeProto) -> dict[str, Any]:
    """`shape` is None where even the rank is not declared, as for a sequence."""
    if declared.HasField("optional_type"):
        return _declared_type(declared.optional_type.elem_type)
    element = declared.tensor_type
    shape = tuple(map(_dimension, element.shape.dim)) if element.HasField("shape") else None
    return {"shape": shape, "dtype": NAMES.get(element.elem_type, "float32")}


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return _text(dim.dim_param) if dim.dim_param not in ("", "?", "-1", "None") else None


def _hard_to_infer(described: Sequence[dict[str, Any]], weights: dict[str, dict[str, Any]]) -> set[str]:
    """Outputs of custom operators, and of those whose shape constants may be in an absent file."""
    absent = {name for name, data in weights.items() if data["dtype"] == "int64" and "value" not in data}
    return {
        tensor_name
        for data in described
        if "domain" in data
        or not onnx.defs.has(data["op"])
        or (absent and absent.intersection(data["inputs"]))
        for tensor_name in data["outputs"]
    }


def _declared_tensors(proto: onnx.GraphProto, wanted: Container[str]) -> dict[str, dict[str, Any]]:
    infos = [*proto.value_info, *proto.output] if wanted else []
    return {info.name: _declared_type(info.type) for info in infos if info.name in wanted}


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else _text(domain)


def _text(field: str | bytes) -> str:
    # protobuf hands back bytes for a string field that is not UTF-8.
    return field if isinstance(field, str) else field.decode(errors="replace")


def _detached(message: Any) -> Any:
    """A copy, because a part of a message keeps the whole model in memory."""
    return type(message).FromString(message.SerializeToString())
