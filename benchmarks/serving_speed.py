"""How long the serving simulation and a plan take.

python -m benchmarks.serving_speed
"""

import time

from costmodel import serving

BATCHER = "max_batch_size: 8 dynamic_batching {{ {} }}".format
TIMEOUT = "default_queue_policy {{ default_timeout_microseconds: 30000 timeout_action: {} }}".format
# A config, and the requests a second. Full batches of 8 sustain 4000.
SERVERS = {
    "no batching": ("max_batch_size: 8", 600),
    "light load": (BATCHER(""), 200),
    "queue delay": (BATCHER("max_queue_delay_microseconds: 1000"), 3000),
    "overload, unbounded queue": (BATCHER(""), 8000),
    "overload, timeouts": (BATCHER(TIMEOUT("REJECT")), 8000),
    "overload, priorities and demotion": (
        BATCHER(f"priority_levels: 2 default_priority_level: 2 {TIMEOUT('DELAY')}"),
        8000,
    ),
}
DEVICES = ["t4", "l4", "a100-sxm4-80gb"]
PLANS = [{"rate": 500}, {"rate": 20_000, "runtime": "tensorrt", "dtype": "float16"}]


def simulation_s(text: str, rate: float, requests: int) -> float:
    config = serving.parse_config(text)
    workload = serving.Poisson(rate, requests / rate, priority={1: 1, 2: 1})
    started = time.perf_counter()
    result = serving.simulate(config, lambda samples: 0.0012 + 0.0001 * samples, workload)
    _ = result.requests, result.stats()
    return time.perf_counter() - started


def main() -> None:
    simulation_s(*SERVERS["light load"], 100)  # pays for the imports
    print(f"{'Seconds for so many requests':<34}{'100,000':>10}{'1,000,000':>11}")
    for name, server in SERVERS.items():
        print(f"{name:<34}{simulation_s(*server, 10**5):>10.2f}{simulation_s(*server, 10**6):>11.1f}")
    for options in PLANS:
        started = time.perf_counter()
        plan = serving.plan("resnet50", DEVICES, p99_s=0.05, **options)
        print(
            f"plan of resnet50, {options}: {time.perf_counter() - started:.1f} s, {len(plan.trials)} trials"
        )


if __name__ == "__main__":
    main()
