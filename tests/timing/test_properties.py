"""What holds for any kernel on any device, tried on seeded random ones."""

from math import exp, log
from random import Random

import pytest

import costmodel
from costmodel.ir.work import Kind, Trait
from costmodel.timing.model import Conditions, Host
from costmodel.timing.registry import time_model
from tests.timing.kernels import attention, convolution, loop, product

CATALOG = costmodel.devices()
GPUS, CPUS = ([costmodel.device(n) for n in CATALOG.index[CATALOG["kind"] == k]] for k in ("gpu", "cpu"))
DRAWS = 300
ROWS, IMAGES, HEADS = (
    [(1, 2**17), (16, 2**14)],
    [(1, 64), (7, 128), (8, 512)],
    [(1, 256), (1, 2048), (16, 4096), (32, 80)],
)
#: How to make each kind of kernel, and the range of each of its sizes.
FAMILIES = {
    "product": (lambda dtype, *sizes: product(dtype, 1, *sizes), [(1, 8192), (16, 8192), (16, 8192)]),
    "batched product": (product, [(2, 256), (1, 512), (16, 512), (16, 512)]),
    "1x1 convolution": (convolution(1), [*IMAGES, (8, 512)]),
    "3x3 convolution": (convolution(3), [*IMAGES, (8, 512)]),
    "planar convolution": (convolution(3, traits=()), [*IMAGES, (8, 512)]),
    "depthwise convolution": (convolution(3, depthwise=True), IMAGES),
    "attention": (attention(), HEADS),
    "causal attention": (attention(causal=True, traits=[Trait.KV_CACHE]), HEADS),
    "masked attention": (attention(traits=[Trait.MASK]), HEADS),
    "pointwise": (loop(Kind.ELEMENTWISE, 1), ROWS),
    "activation": (loop(Kind.ELEMENTWISE, 4, 1), ROWS),
    "norm": (loop(Kind.NORM, 7), ROWS),
    "softmax": (loop(Kind.SOFTMAX, 4, 1), ROWS),
    "reduction": (loop(Kind.REDUCE, 1), ROWS),
    "transpose": (loop(Kind.TRANSPOSE, 0), ROWS),
    "gather": (loop(Kind.GATHER, 0), ROWS),
}
everywhere = pytest.mark.parametrize("devices", [GPUS, CPUS], ids=["gpu", "cpu"])
every_family = pytest.mark.parametrize("family", FAMILIES)


def draws(family, devices):
    """A device, a type, and sizes that are even on a logarithmic scale. The larger are multiples of 8."""
    random = Random(family)
    for _ in range(DRAWS):
        device = random.choice(devices)
        dtypes = ["float32", "float16"] if device.kind == "gpu" else ["float32"]
        dtype = random.choice(dtypes + ["int8"] * ("product" in family or "convolution" in family))
        sizes = [round(exp(random.uniform(log(low), log(high)))) for low, high in FAMILIES[family][1]]
        yield device, dtype, [size if size < 16 else size // 8 * 8 for size in sizes]


def timed(work, device, threads=None):
    return time_model(device, Conditions(Host(), False, threads, 2**28)).time(work)


def roofline(work, device):
    return time_model(device, Conditions(None)).time(work)


def scaled(device, factor, *facts):
    def more(value):
        return {k: v * factor for k, v in value.items()} if isinstance(value, dict) else value * factor

    return device.replace(**{fact: more(value) for fact in facts if (value := getattr(device, fact))})


@everywhere
@every_family
def test_more_work_is_never_faster(family, devices):
    """Three times a size has the same alignment. On one thread, since more work may wake more of them."""
    make, _ = FAMILIES[family]
    for device, dtype, sizes in draws(family, devices):
        # Rows that fill a CPU's register tile run about as fast as the fewer that leave it idle.
        slack = 0.95 if device.kind == "cpu" and "product" in family else 1 - 1e-9
        time_s = slack * timed(make(dtype, *sizes), device, threads=1).time_s
        for grown in range(len(sizes)):
            larger = [3 * size if place == grown else size for place, size in enumerate(sizes)]
            assert timed(make(dtype, *larger), device, threads=1).time_s >= time_s, (
                device.name,
                sizes,
                grown,
            )


@everywhere
@every_family
def test_a_better_device_is_never_slower(family, devices):
    """On one thread, since data that stays in another core's L2 is further away than L3."""
    improvements = [
        ["memory_bandwidth_gb_s"],
        ["peak_tflops"],
        ["peak_tflops", "clock_mhz"],
        ["l2_mib"],
        ["l3_mib"],
        ["power_w"],
        # An SM's links, and its rows' room in L2, are its share of the whole, so SMs come with their share.
        ["sms", "cores", "peak_tflops", "memory_bandwidth_gb_s", "l2_mib", "power_w"],
    ]
    random = Random(family)
    for device, dtype, sizes in draws(family, devices):
        work, facts = FAMILIES[family][0](dtype, *sizes), random.choice(improvements)
        before, after = (timed(work, each, threads=1).time_s for each in (device, scaled(device, 2, *facts)))
        assert after <= before * (1 + 1e-9), (device.name, sizes, facts)


@every_family
def test_more_threads_cost_at_most_their_forking_and_sharing(family):
    for device, dtype, sizes in draws(family, CPUS):
        work = FAMILIES[family][0](dtype, *sizes)
        alone_s, together_s = timed(work, device, threads=1).time_s, timed(work, device, threads=4).time_s
        sharing_s = 5e-6 + work.bytes / 5e9
        assert together_s <= alone_s + sharing_s, (device.name, sizes)


@everywhere
@every_family
def test_no_kernel_is_faster_than_its_roofline(family, devices):
    """But for the arithmetic that it skips, a clock above the datasheet's, and the bytes that caches hold."""
    for device, dtype, sizes in draws(family, devices):
        work = FAMILIES[family][0](dtype, *sizes)
        time_s, bounds = timed(work, device).time_s, roofline(work, device)
        on_plain_cores = device.kind == "gpu" and device.peak(dtype, matrix=True).dtype == "float32"
        has_winograd = (
            work.conv and work.conv.kernel == (3, 3) and (on_plain_cores or not device.has_tensor_cores)
        )
        skipping = 4 if has_winograd and device.kind == "gpu" else 2 if "causal" in family else 1
        boost = 1.25 if device.boosts_past_clock else 1
        assert time_s * skipping * boost >= bounds.compute_s, (device.name, dtype, sizes)
        cached_bytes = 2**20 * ((device.l2_mib or 32) * (device.cores or 1) + (device.l3_mib or 0))
        assert time_s >= (work.bytes - 1.5 * cached_bytes) / device.bandwidth_bytes_s, (device.name, sizes)


@everywhere
@every_family
def test_a_kernel_far_above_its_roofline_shows_why(family, devices):
    """Memory alone never makes it so, and the time is no more than its parts account for."""
    for device, dtype, sizes in draws(family, devices):
        work = FAMILIES[family][0](dtype, *sizes)
        timing = timed(work, device)
        if timing.bound != "launch":
            assert timing.time_s <= 3.01 * getattr(timing, f"{timing.bound}_s"), (device.name, sizes)
        if timing.bound == "memory" and device.kind == "gpu" and not timing.caveats:
            assert timing.memory_s <= 5 * roofline(work, device).time_s, (device.name, dtype, sizes)


@everywhere
@every_family
def test_a_large_kernel_is_near_its_roofline(family, devices):
    make, ranges = FAMILIES[family]
    for device in devices:
        work = make("float32" if device.kind == "cpu" else "float16", *[high for _, high in ranges])
        assert timed(work, device).time_s <= 8 * roofline(work, device).time_s, device.name


@pytest.mark.parametrize("family", ["pointwise", "activation", "norm", "softmax", "reduction"])
def test_a_generated_kernel_is_no_slower_than_the_librarys(family):
    for device, dtype, sizes in draws(family, GPUS):
        work = FAMILIES[family][0](dtype, *sizes)
        assert timed(work.with_traits(Trait.GENERATED), device).time_s <= timed(work, device).time_s


def test_without_a_cache_causal_attention_is_no_slower_than_full():
    for device, dtype, (heads, queries, _, width) in draws("attention", GPUS):
        full = attention()(dtype, heads, queries, queries, width)
        causal = full._replace(attention=full.attention._replace(causal=True))
        assert timed(causal, device).time_s <= timed(full, device).time_s * (1 + 1e-9)


@pytest.mark.parametrize("family", [name for name in FAMILIES if "convolution" in name])
def test_a_float8_convolution_costs_about_what_an_int8_one_does_at_the_same_peak(family):
    cards = [card for card in GPUS if card.peak("float8", True)[::2] == card.peak("int8", True)[::2]]
    for device, _, sizes in draws(family, cards):
        work = FAMILIES[family][0]("int8", *sizes)
        ratio = timed(work._replace(dtype="float8e4m3fn"), device).time_s / timed(work, device).time_s
        assert 1 / 1.6 < ratio < 1.6, (device.name, sizes)
