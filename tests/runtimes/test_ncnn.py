import costmodel
from costmodel.ir.work import Trait
from tests.builders import Graph


def block(channels=32, **attrs):
    graph = Graph()
    x, filters = graph.input("x", 1, channels, 48, 48), graph.weight("w", channels, channels, 3, 3)
    statistics = [graph.weight(name, channels) for name in ("scale", "bias", "mean", "variance")]
    normed = graph.op(
        "norm", "BatchNormalization", graph.op("conv", "Conv", x, filters, **attrs), *statistics
    )
    graph.op("relu", "Relu", normed)
    return graph


def is_winograd(graph, **options):
    kernels = costmodel.estimate(graph, "rpi5", runtime="ncnn", **options)._run.lowered.kernels
    return any(Trait.WINOGRAD in kernel.work.traits for kernel in kernels)


def test_a_convolution_takes_in_its_norm_and_its_activation():
    est = costmodel.estimate(block(), "rpi5", runtime="ncnn")
    assert [set(nodes) for nodes in est.kernels["nodes"]] == [{"conv", "norm", "relu"}]
    assert est.macs == 46 * 46 * 32 * 32 * 9 and est.interval_s is None and not est.inaccurate_nodes


def test_only_a_wide_float_convolution_of_stride_1_is_winograd_s():
    assert is_winograd(block()) and is_winograd(block(), dtype="float16")
    assert not (
        is_winograd(block(8)) or is_winograd(block(strides=(2, 2))) or is_winograd(block(), dtype="int8")
    )


def test_it_says_that_a_gpu_is_not_modelled():
    assert "not validated on t4" in str(costmodel.estimate(block(), "t4", runtime="ncnn").notes)
