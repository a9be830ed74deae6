"""The processor time of a language model's estimate, simulation and plan: python -m benchmarks.llm_speed"""

import time
from functools import partial

import costmodel
from costmodel import Parallel, serving
from tests.zoo.decoders import ALL

SEVENTY = ALL["llama-3.1-70b"]
PRICES = {"l40s": 1.9, "a100-sxm4-80gb": 2.5, "h100-sxm": 4.0, "h200-sxm": 4.6, "b200-sxm": 7.0}
LENGTHS = {"prompt": range(200, 2000), "generate": range(50, 500)}


def seconds(function, rounds=1):
    times = []
    for _ in range(rounds):
        started = time.process_time()
        function()
        times.append(time.process_time() - started)
    return min(times)


def main():
    bert_s = seconds(partial(costmodel.estimate, "bert_base", "h100-sxm"), 7)
    for tp in (1, 4):
        llm_s = seconds(partial(costmodel.estimate_llm, SEVENTY, "h100-sxm", parallel=Parallel(tp=tp)), 7)
        print(f"estimate_llm of 70B, tp={tp}: {llm_s * 1e3:.0f} ms, {llm_s / bert_s:.1f} times bert_base")
    simulate = partial(serving.simulate_llm, SEVENTY, "h100-sxm", parallel=Parallel(tp=4), **LENGTHS)
    loads = {
        "5 requests a second": partial(serving.Poisson, 5),
        "past capacity": partial(serving.Poisson, 500),
        "256 clients": partial(serving.Concurrency, 256),
    }
    for name, load in loads.items():
        few_s, many_s = (seconds(partial(simulate, load(requests=count))) for count in (10_000, 100_000))
        print(f"simulate_llm, {name}: {few_s:.1f} s for 10,000 requests, {many_s:.1f} s for 100,000")
    goal = {"rate": 20, "ttft_s": 0.5, "time_per_token_s": 0.03, "prompt": 1024, "generate": 256}
    for name in ("llama-3.1-8b", "llama-3.1-70b", "qwen3-30b-a3b"):
        plan_s = seconds(partial(serving.plan_llm, ALL[name], list(PRICES), prices=PRICES, **goal))
        print(f"plan_llm of {name} over five devices: {plan_s:.1f} s")


if __name__ == "__main__":
    main()
