"""The kernels that a table of timings can name, each as the smallest graph that runs it."""

from __future__ import annotations

from typing import NamedTuple

import networkx as nx

from costmodel.zoo.builder import Builder

PRODUCTS = ("matmul", "linear", "bmm")
_BINARY = {"add": "Add", "mul": "Mul", "div": "Div", "pow": "Pow"}
_UNARY = {"relu": "Relu", "tanh": "Tanh", "gelu": "Gelu", "softmax": "Softmax"}
VECTOR_OPS = (
    *_BINARY,
    *(f"{op}_scalar" for op in _BINARY),
    *_UNARY,
    "gelu_tanh",
    "layernorm",
    "rmsnorm",
    "silu_mul",
)


class GemmShape(NamedTuple):
    op: str
    m: int
    n: int
    k: int
    batch: int = 1

    def add_to(self, net: Builder) -> str:
        op, m, n, k, batch = self
        if op == "bmm":
            return net.op("MatMul", net.input("a", (batch, m, k)), net.input("b", (batch, k, n)))
        bias = (net.weight("bias", n),) if op == "linear" else ()
        return net.op("Gemm", net.input("a", (batch * m, k)), net.weight("b", k, n), *bias)


class ConvShape(NamedTuple):
    op: str
    c_in: int
    h: int
    w: int
    c_out: int
    kh: int
    kw: int
    batch: int = 1
    stride_h: int = 1
    stride_w: int = 1
    pad_h: int = 0
    pad_w: int = 0
    groups: int = 1

    def add_to(self, net: Builder) -> str:
        image = net.input("image", (self.batch, self.c_in, self.h, self.w))
        filters = net.weight("filters", self.c_out, self.c_in // self.groups, self.kh, self.kw)
        strides, pads = (self.stride_h, self.stride_w), (self.pad_h, self.pad_w) * 2
        return net.op("Conv", image, filters, strides=strides, pads=pads, group=self.groups)


class AttentionShape(NamedTuple):
    op: str
    q_len: int
    kv_len: int
    heads: int
    head_dim: int
    batch: int = 1
    #: 0: as many as `heads`.
    kv_heads: int = 0
    causal: int = 0

    def add_to(self, net: Builder) -> str:
        queries = net.input("queries", (self.batch, self.heads, self.q_len, self.head_dim))
        cached = self.op == "cached_attention"
        new = min(self.q_len, self.kv_len) if cached else self.kv_len
        operands: list[str | None] = [queries, *self._keys_and_values(net, "new", new)]
        if cached:
            operands += [None, *self._keys_and_values(net, "past", self.kv_len - new)]
        return net.op("Attention", *operands, is_causal=int(self.causal and self.q_len > 1))

    def _keys_and_values(self, net: Builder, age: str, length: int) -> list[str]:
        shape = (self.batch, self.kv_heads or self.heads, length, self.head_dim)
        return [net.input(f"{age} {name}", shape) for name in ("keys", "values")]


class VectorShape(NamedTuple):
    op: str
    rows: int
    cols: int

    def add_to(self, net: Builder) -> str:
        op, rows, cols = self
        x = net.input("x", (rows, cols))
        if binary := _BINARY.get(op.removesuffix("_scalar")):
            return net.op(binary, x, net.input("y", (rows, cols)) if op in _BINARY else net.constant(3.0))
        match op:
            case "gelu_tanh":
                return net.op("Gelu", x, approximate="tanh")
            case "layernorm":
                return net.op("LayerNormalization", x, net.weight("scale", cols), net.weight("bias", cols))
            case "rmsnorm":
                return net.op("RMSNormalization", x, net.weight("scale", cols))
            case "silu_mul":
                return net.op("Mul", net.op("Mul", x, net.op("Sigmoid", x)), net.input("y", (rows, cols)))
        return net.op(_UNARY[op], x)


KernelShape = GemmShape | ConvShape | AttentionShape | VectorShape

SHAPES: dict[str, type[KernelShape]] = {
    **dict.fromkeys(PRODUCTS, GemmShape),
    "conv": ConvShape,
    **dict.fromkeys(("attention", "cached_attention"), AttentionShape),
    **dict.fromkeys(VECTOR_OPS, VectorShape),
}


def graph_of(shape: KernelShape, dtype: str) -> nx.DiGraph[str]:
    net = Builder(shape.op, dtype)
    return net.finish(shape.add_to(net))
