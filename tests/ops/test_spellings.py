"""Equal spellings give equal Work, on seeded random sizes."""

import random

import pytest

from costmodel import estimate
from tests.builders import Graph
from tests.ops.nodes import data, known, weight, work

seeds = pytest.mark.parametrize("seed", range(3))


def draws(seed, count=40):
    return [random.Random(seed * count + index) for index in range(count)]


def sizes(draw, count):
    return [draw.choice([1, 2, 3, 8, 64]) for _ in range(count)]


def without_settings(counted):
    """Operands that hold axes, bounds and the like are not read."""
    return counted._replace(reads=tuple(filter(None, counted.reads)))


@seeds
def test_an_einsum_is_the_matmul_that_it_spells(seed):
    for draw in draws(seed):
        size, dtype = (
            dict(zip("abikj", sizes(draw, 5), strict=True)),
            draw.choice(["float32", "float16", "int32"]),
        )
        left, right = draw.choice(["k", "ik", "bik", "abik"]), draw.choice(["k", "kj", "bkj", "abkj"])
        output = "".join(label for label in "abij" if label in left + right)
        stretched = {draw.choice("ab"): 1}
        a = data(*(size[label] for label in left), dtype=dtype)
        b = weight(*((size | stretched)[label] for label in right), dtype=dtype)
        plain = work("MatMul", a, b)
        assert work("Einsum", a, b, equation=f"{left},{right}->{output}") == plain
        if "i" in left and "j" in right:
            swapped = work("Einsum", b, a, equation=f"{right},{left}->{output}")
            assert swapped._replace(reads=swapped.reads[::-1]) == plain
            if len(left) == len(right):
                assert work("Einsum", a, b, equation="...ik,...kj") == plain


@seeds
def test_gemm_matmul_and_einsum_agree_on_matrices(seed):
    for draw in draws(seed):
        m, k, n = sizes(draw, 3)
        a, b, plain = data(m, k), weight(k, n), work("MatMul", data(m, k), weight(k, n))
        assert work("Gemm", a, b) == plain
        assert without_settings(work("Gemm", a, b, weight(n), beta=0.0)) == plain
        assert work("Einsum", a, weight(n, k), equation="ik,jk->ij") == work(
            "Gemm", a, weight(n, k), transB=1
        )
        assert work("Einsum", data(k, m), b, equation="ki,kj") == work("Gemm", data(k, m), b, transA=1)


@seeds
def test_an_einsum_without_a_product_is_its_plain_operator(seed):
    for draw in draws(seed):
        x, order = data(*sizes(draw, 3)), draw.sample(range(3), 3)
        output = "".join("abc"[axis] for axis in order)
        assert work("Einsum", x, equation=f"abc->{output}") == work("Transpose", x, perm=order)
        summed = work("ReduceSum", x, known([order[0]]), keepdims=0)
        assert work("Einsum", x, equation=f"abc->{''.join(sorted(output[1:]))}") == without_settings(summed)
        assert work("Einsum", x, weight(x.shape[2]), equation="abc,c->abc") == work(
            "Mul", x, weight(x.shape[2])
        )


def lines(draw, op):
    """One window over a line: as 1-D, 1 x N, N x 1 and 1 x N x 1. Each is (input, filter, attrs)."""
    taps, stride, length = draw.randint(1, 5), draw.randint(1, 3), draw.choice([16, 100, 1024])
    channels, groups = draw.choice([(8, 1), (64, 1), (64, 64)])
    for before, after in ((0, 0), (1, 0), (0, 1), (1, 1)):

        def spread(size, rest=1, before=before, after=after):
            return (rest,) * before + (size,) + (rest,) * after

        attrs = {"kernel_shape": spread(taps), "strides": spread(stride), "pads": spread(taps // 2, 0) * 2}
        if "Conv" in op:
            yield (
                (4, channels, *spread(length)),
                [(channels, channels // groups, *spread(taps))],
                attrs | {"group": groups},
            )
        else:
            yield (4, channels, *spread(length)), [], {} if "Global" in op else attrs


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool"])
def test_a_line_is_the_same_work_in_any_rank(op):
    for draw in draws(0):
        spelt = {work(op, data(*x), *(weight(*w) for w in ws), **attrs) for x, ws, attrs in lines(draw, op)}
        assert len(spelt) == 1


@pytest.mark.parametrize(("device", "runtime"), [("a100-sxm4-80gb", "plain"), ("l4", "pytorch")])
@pytest.mark.parametrize("op", ["Conv", "MaxPool"])
def test_a_line_takes_the_same_time_in_1d_and_2d(op, device, runtime):
    for draw in draws(0, 4):
        times = []
        for x, ws, attrs in list(lines(draw, op))[:3]:
            g = Graph()
            g.op("y", op, g.input("x", *x), *(g.weight("w", *w) for w in ws), **attrs)
            times.append(estimate(g, device, runtime=runtime, dtype="float16").latency_s)
        assert max(times) <= 1.1 * min(times)


@pytest.mark.parametrize("op", ["Add", "Mul", "Max", "Min", "Sum", "Mean", "Equal"])
def test_the_order_of_commuting_operands_changes_only_the_order_of_reads(op):
    for draw in draws(0):
        shape = sizes(draw, 4)
        a, b = (
            kind(*(draw.choice([1, size]) for size in shape[draw.randrange(5) :])) for kind in (data, weight)
        )
        swapped = work(op, b, a)
        assert swapped._replace(reads=swapped.reads[::-1]) == work(op, a, b)


@seeds
def test_settings_cost_the_same_as_attributes_and_as_operands(seed):
    for draw in draws(seed, 10):
        x, axis = data(*(2 * size for size in sizes(draw, 3)), 1), draw.randrange(3)
        pads, scales, half = [0, 1, 2, 0, 1, 0, 2, 0], [1.0, 1.0, 2.0, 3.0], x.shape[axis] // 2
        bounds = [known(0, "float32"), known(6, "float32")]
        for op, opset, old, operands, both in [
            ("Clip", 10, {"min": 0, "max": 6}, bounds, {}),
            ("Pad", 10, {"pads": pads}, [known(pads), bounds[0]], {}),
            (
                "Slice",
                9,
                {"starts": [0], "ends": [half], "axes": [axis]},
                map(known, ([0], [half], [axis], [1])),
                {},
            ),
            ("Split", 11, {"split": [half, half]}, [known([half, half])], {"axis": axis, "outputs": 2}),
            ("Squeeze", 11, {"axes": [3]}, [known([3])], {}),
            ("Unsqueeze", 11, {"axes": [axis]}, [known([axis])], {}),
            ("ReduceSum", 11, {"axes": [axis]}, [known([axis])], {}),
            ("ReduceMean", 17, {"axes": [axis]}, [known([axis])], {}),
            ("TopK", 9, {"k": half}, [known([half])], {"axis": axis, "outputs": 2}),
            ("Dropout", 10, {"ratio": 0.5}, [known(0.5, "float32")], {}),
            ("DFT", 17, {"axis": axis}, [None, known(axis)], {}),
            ("Softmax", 11, {"axis": 3}, [], {}),
            ("Upsample", 7, {"scales": scales}, [None, known(scales, "float32")], {}),
        ]:
            new = work(op.replace("Upsample", "Resize"), x, *operands, opset=21, **both)
            assert without_settings(new) == without_settings(work(op, x, opset=opset, **old, **both)), op
