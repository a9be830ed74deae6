import json

import pytest

import costmodel
from costmodel import Cluster, Parallel, estimate_llm, zoo
from tests.zoo.decoders import ALL, SMALL

EIGHT, SEVENTY = ALL["llama-3.1-8b"], ALL["llama-3.1-70b"]
ENGINES = ["vllm", "vllm-v0", "sglang", "tensorrt-llm"]
H100 = costmodel.device("h100-sxm")


@pytest.mark.parametrize(
    ("device", "runtime"),
    [
        ("l4", "vllm"),
        ("t4", "vllm"),
        ("mi300x", "vllm"),
        ("gtx-1080ti", "pytorch"),
        ("epyc-7742", "onnxruntime"),
    ],
)
def test_the_default_is_vllm_where_it_runs(device, runtime):
    llm = estimate_llm(SMALL["llama"], device)
    assert llm.runtime == llm.to_dict()["runtime"] == runtime and f"({runtime}" in str(llm)


@pytest.mark.parametrize("runtime", [*ENGINES, "pytorch"])
@pytest.mark.parametrize("name", ["llama-3.1-8b", "gpt-oss-20b", "deepseek_v3", "nemotron_h"])
def test_its_steps_are_those_of_the_whole_graph(name, runtime):
    config = ALL[name] | {"num_hidden_layers": 4}
    config |= {"layer_types": config["layer_types"][:4]} if "layer_types" in config else {}
    llm = estimate_llm(config, H100, runtime=runtime, batch=2, prompt=300, generate=101)
    graph = zoo.decoder(config)
    prefill, decode = (
        costmodel.estimate(graph, H100, runtime=runtime, batch=2, dims=dims).latency_s
        for dims in ({"seq": 300}, {"past": 350})
    )
    assert (llm.time_to_first_token_s, llm.time_per_token_s) == pytest.approx((prefill, decode), rel=0.01)
    assert llm.total_time_s == pytest.approx(prefill + 100 * decode, rel=0.01)


@pytest.mark.parametrize("runtime", ENGINES)
def test_no_engine_beats_the_cards_peaks(runtime):
    llm = estimate_llm(EIGHT, H100, runtime=runtime, prompt=4096)
    layers = llm.parameters - 2 * 128256 * 4096
    assert 1 < llm.time_per_token_s / (2 * layers / H100.bandwidth_bytes_s) < 2.5
    assert 1 < llm.time_to_first_token_s / (2 * layers * 4096 / (H100.peak_tflops["bfloat16"] * 1e12)) < 3


def test_the_host_bounds_a_small_model_without_cuda_graphs():
    def token_s(**options):
        return estimate_llm(SMALL["qwen2"] | {"num_hidden_layers": 24}, H100, **options).time_per_token_s

    assert 2 * token_s() < token_s(cuda_graph=False) < token_s(runtime="pytorch")
    assert token_s(runtime="pytorch", host_cpu=2) == pytest.approx(
        2 * token_s(runtime="pytorch", host_cpu=1), rel=0.02
    )


def test_fewer_bits_shorten_a_token_and_only_their_arithmetic_a_prompt():
    plain, fp8, int4 = (
        estimate_llm(EIGHT, H100, prompt=4096, quantization=q) for q in (None, "fp8", "int4-weights")
    )
    assert max(fp8.time_per_token_s, int4.time_per_token_s) < 0.9 * plain.time_per_token_s
    assert fp8.time_to_first_token_s < plain.time_to_first_token_s <= int4.time_to_first_token_s


def test_tensor_parallelism_splits_the_weights_and_the_cache():
    one, four, sixteen = (estimate_llm(SEVENTY, H100, parallel=Parallel(tp=tp)) for tp in (1, 4, 16))
    assert (one.fits, one.max_batch, four.fits) == (False, 0, True)
    assert one.parameters == four.parameters and four.weight_bytes == pytest.approx(
        one.weight_bytes / 4, rel=0.01
    )
    # Eight KV heads are copied, and no longer split, over sixteen ranks.
    assert one.kv_cache_bytes == 4 * four.kv_cache_bytes == 8 * sixteen.kv_cache_bytes
    assert one.time_per_token_s / 4 < four.time_per_token_s < one.time_per_token_s / 2
    assert four == estimate_llm(SEVENTY, Cluster.of(H100, 4), parallel=Parallel(tp=4))


@pytest.mark.parametrize(
    "name", ["deepseek-v3", "nemotron-h-56b", "qwen3.5-35b-a3b", "gemma-4-26b-a4b", "olmo2"]
)
def test_every_kind_of_layer_is_split(name):
    one, two = (estimate_llm(ALL[name], H100, parallel=Parallel(tp=tp)) for tp in (1, 2))
    assert two.weight_bytes == pytest.approx(one.weight_bytes / 2, rel=0.01)
    # Each rank needs all of a latent.
    assert two.kv_cache_bytes == one.kv_cache_bytes / (1 if name == "deepseek-v3" else 2)


def attention_s(step):
    kernels = step.kernels
    return kernels[kernels.op.str.endswith("Attention")].time_s.sum()


def test_latents_are_read_once_for_all_heads():
    config = ALL["deepseek-v3"] | {"num_hidden_layers": 1}
    llm = estimate_llm(config, H100, parallel=Parallel(tp=8), batch=64, prompt=8000, generate=1)
    assert 0.8 < attention_s(llm.decode) / (llm.kv_cache_bytes / H100.bandwidth_bytes_s) < 2


def test_an_engine_skips_the_keys_outside_a_window():
    def prompt_s(window):
        config = ALL["mistral-7b"] | {"num_hidden_layers": 1, "sliding_window": window}
        return attention_s(estimate_llm(config, H100, prompt=8192).prefill)

    assert prompt_s(256) < prompt_s(None) / 4 and 0.6 < prompt_s(4096) / prompt_s(None) <= 1.05


def test_a_pipeline_splits_the_memory_and_not_the_time():
    one, two = (estimate_llm(SEVENTY, H100, parallel=Parallel(pp=pp)) for pp in (1, 2))
    assert two.weight_bytes == pytest.approx(one.weight_bytes / 2, rel=0.01)
    assert one.time_per_token_s < two.time_per_token_s < 1.05 * one.time_per_token_s
    assert two.decode.latency_s == pytest.approx(two.time_per_token_s, rel=0.02)


def test_experts_are_spread_over_the_ranks():
    whole, spread = (estimate_llm(ALL["mixtral-8x7b"], H100, parallel=Parallel(tp=n, ep=n)) for n in (1, 4))
    assert spread.weight_bytes == pytest.approx(whole.weight_bytes / 4, rel=0.01)


def test_replicas_share_the_batch_and_each_device_is_paid_for():
    one = estimate_llm(EIGHT, H100, batch=8, price=3.6)
    two = estimate_llm(EIGHT, H100, batch=16, price=3.6, parallel=Parallel(dp=2))
    assert one.cost_per_million_tokens == pytest.approx(0.001 * one.total_time_s / (8 * 128) * 1e6)
    assert (two.total_time_s, two.max_batch) == (one.total_time_s, 2 * one.max_batch)
    assert two.cost_per_million_tokens == pytest.approx(one.cost_per_million_tokens)


@pytest.mark.parametrize("runtime", ["vllm", "sglang", "tensorrt-llm", "pytorch"])
def test_the_largest_batch_fits_and_one_more_does_not(runtime):
    def at(batch):
        return estimate_llm(EIGHT, "l40s", runtime=runtime, prompt=16, generate=4000, batch=batch)

    largest = at(1).max_batch
    assert at(largest).fits and not at(largest + 1).fits


def test_an_interval_is_given_only_for_runs_like_the_published_ones():
    llm = estimate_llm(EIGHT, H100)
    assert llm.interval_s[0] < llm.total_time_s < llm.interval_s[1] < 1.6 * llm.total_time_s
    unlike = [
        estimate_llm(SMALL["nemotron_h"], H100),
        estimate_llm(SMALL["llama"], "epyc-7742"),
        estimate_llm(SMALL["llama"], H100, runtime="tensorrt"),
        estimate_llm(SMALL["mixtral"], H100, runtime="pytorch"),
        estimate_llm(EIGHT, H100, parallel=Parallel(tp=16)),
    ]
    assert [llm.interval_s for llm in unlike] == [None] * 5 and unlike[0].inaccurate_share > 0
    assert json.loads(json.dumps(llm.to_dict(), allow_nan=False))["interval_s"] == list(llm.interval_s)


def test_an_engine_says_where_it_cannot_run():
    assert str(estimate_llm(SMALL["llama"], "t4", runtime="tensorrt-llm")).startswith("This cannot run")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": 0}, "prompt"),
        ({"generate": 1.5}, "generate"),
        ({"price": -1}, "price"),
        ({"memory_share": 90}, "memory_share"),
        ({"max_batched_tokens": 0}, "max_batched_tokens"),
        ({"runtime": "vlm"}, "vllm"),
        ({"quantisation": "fp8"}, "Did you mean 'quantization'"),
        ({"dims": {"seq": 8}}, "prompt and generate"),
        ({"parallel": Parallel(tp=3)}, "tp=3"),
        ({"parallel": Parallel(pp=5)}, "4 layers"),
        ({"parallel": Parallel(cp=2)}, "no use for cp"),
        ({"parallel": Parallel(dp=2), "batch": 1}, "idle"),
    ],
)
def test_a_wrong_option_is_refused(options, cause):
    with pytest.raises(costmodel.CostModelError, match=cause):
        estimate_llm(SMALL["llama"], H100, **options)
