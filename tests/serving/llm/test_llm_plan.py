import json
import pickle
import shlex

import pytest

import costmodel
from costmodel import Parallel
from costmodel.serving import Poisson, plan_llm, simulate_llm
from tests.zoo.decoders import ALL, SMALL

EIGHT = ALL["llama-3.1-8b"]
LENGTHS = {"prompt": 500, "generate": 100}
GOAL = {"rate": 30, "ttft_s": 0.5, "time_per_token_s": 0.04, **LENGTHS}


@pytest.fixture(scope="module")
def plan():
    prices = {"l40s": 1.9, "h100-sxm": 40.0, "gtx-1080ti": 0.1}
    return plan_llm(EIGHT, list(prices), prices=prices, quantizations=[None], **GOAL)


def test_the_cheapest_comes_first_and_all_meet_the_limits(plan):
    table = plan.table
    assert table.device[0] == "l40s" and table.cost_per_hour.is_monotonic_increasing
    assert (table.time_to_first_token_s <= 0.5).all() and (table.time_per_token_s <= 0.04).all()
    assert table.cost_per_million_tokens[0] == pytest.approx(1.9 * table.devices[0] / 3600 / 3000 * 1e6)
    assert plan.rejected.set_index("device").why["gtx-1080ti"] == "vllm does not run on it"
    assert json.loads(json.dumps(plan.to_dict(), allow_nan=False))["command"] == plan.command()
    assert f"x l40s, for {table.cost_per_hour[0]:.2f} an hour\n  vllm serve MODEL" in str(plan)
    assert pickle.loads(pickle.dumps(plan)).command() == plan.command()


def test_a_simulation_confirms_it_and_one_replica_fewer_fails(plan):
    best = plan.table[plan.table.replicas > 1].iloc[0]

    def meets(replicas):
        limits = {"max_batched_tokens": best.max_batched_tokens, "max_sequences": best.max_sequences}
        load, parallel = Poisson(30 / replicas, requests=1500, seed=7), Parallel(tp=best.tp, pp=best.pp)
        run = simulate_llm(EIGHT, best.device, load, parallel=parallel, **limits, **LENGTHS)
        first_s, token_s = run.percentiles.p95_s[:2]
        return max(first_s / 0.5, token_s / 0.04)

    assert meets(best.replicas) < 1.05 and meets(best.replicas - 1) > 0.95


def test_on_the_frontier_speed_costs_money(plan):
    frontier = plan.frontier
    assert len(frontier) > 3 and frontier.tokens_per_s_a_user.is_monotonic_decreasing
    assert frontier.cost_per_million_tokens.is_monotonic_decreasing


def test_limits_that_nothing_meets_are_explained():
    plan = plan_llm(ALL["llama-3.1-70b"], "l4", **GOAL | {"time_per_token_s": 0.001}, quantizations=["none"])
    assert plan.table.empty and "No deployment meets" in str(plan)
    assert plan.rejected.why.str.contains("of weights on each l4|a lone request").all()
    with pytest.raises(costmodel.CostModelError, match="no command"):
        plan.command()


def test_a_layout_that_the_model_cannot_take_is_rejected():
    config = SMALL["llama"] | {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 32}
    plan = plan_llm(config, "t4", rate=1, ttft_s=1, time_per_token_s=1, generate=2)
    assert plan.table.tp.tolist() == [1] and plan.rejected.why.str.contains("cannot split").all()


def small_plan(runtime, **options):
    config = SMALL["mixtral"] | {"max_position_embeddings": 32768}
    return plan_llm(config, "h100-sxm", runtime=runtime, **GOAL | {"rate": 0.5, "generate": 2} | options)


@pytest.mark.parametrize(
    ("runtime", "command"),
    [
        (
            "vllm",
            "vllm serve M --tensor-parallel-size 2 --pipeline-parallel-size 2 --enable-expert-parallel "
            "--quantization fp8 --kv-cache-dtype fp8 --max-num-batched-tokens 1024 --max-num-seqs 64 "
            "--max-model-len 512 --gpu-memory-utilization 0.9",
        ),
        (
            "vllm-v0",
            "VLLM_USE_V1=0 vllm serve M --tensor-parallel-size 2 --pipeline-parallel-size 2 "
            "--enable-expert-parallel --quantization fp8 --kv-cache-dtype fp8 --max-num-batched-tokens 1024 "
            "--max-num-seqs 32 --max-model-len 512 --gpu-memory-utilization 0.9 --enable-prefix-caching",
        ),
        (
            "sglang",
            "python -m sglang.launch_server --model-path M --tp-size 2 --pp-size 2 --ep-size 2 "
            "--quantization fp8 --kv-cache-dtype fp8_e4m3 --chunked-prefill-size 1024 "
            "--max-running-requests 64 --context-length 512 --mem-fraction-static 0.86",
        ),
        (
            "tensorrt-llm",
            "trtllm-serve M --tp_size 2 --pp_size 2 --ep_size 2 --kv_cache_dtype fp8 --max_num_tokens 1024 "
            "--max_batch_size 32 --max_seq_len 512 --kv_cache_free_gpu_memory_fraction 0.9",
        ),
    ],
)
def test_the_command_has_the_engines_own_flags(runtime, command):
    layout = {"parallel": Parallel(tp=2, pp=2, ep=2), "max_batched_tokens": 1024, "max_sequences": 64}
    plan = small_plan(runtime, quantization="fp8", kv_dtype="float8", cached_share=0.5, **layout)
    assert plan.command(model="M") == command
    assert any("needs a checkpoint" in note for note in plan.notes) == (runtime == "tensorrt-llm")


def test_a_command_that_would_be_refused_is_not_planned():
    one = {"parallel": Parallel(), "quantization": "none"}
    assert "--max_num_tokens 10003 " in small_plan("tensorrt-llm", prompt=10_000, **one).command()
    assert "503 or more" in small_plan("tensorrt-llm", max_batched_tokens=256, **one).rejected.why[0]
    plan = small_plan("vllm", max_batched_tokens=256, kv_dtype="int8", **one)
    assert "--max-num-seqs 256 " in plan.command() and any("int8 cache" in note for note in plan.notes)
    assert shlex.split(plan.command(model="my model; $x"))[2] == "my model; $x"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rate": 0}, "rate"),
        ({"ttft_s": -1}, "ttft_s"),
        ({"percentile": 101}, "percentile"),
        ({"devices": []}, "devices is empty"),
        ({"runtime": "pytorch"}, "vllm"),
        ({"runtime": "vllm", "runtimes": ["sglang"]}, "not both"),
        ({"price": 2}, "prices"),
        ({"prices": {"l4": "cheap"}}, "cheap"),
        ({"parallel": Parallel(dp=2)}, "without dp"),
    ],
)
def test_a_wrong_goal_is_refused(options, cause):
    with pytest.raises(costmodel.CostModelError, match=cause):
        plan_llm(**{"config": SMALL["llama"], "devices": "l4"} | GOAL | options)
