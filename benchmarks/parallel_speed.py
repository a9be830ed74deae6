"""How long a training step on a large cluster takes to estimate, against a fresh estimate of bert_base.

python -m benchmarks.parallel_speed
"""

from functools import partial
from itertools import product
from time import process_time

from costmodel import Parallel, Training, estimate, zoo

GPT_175B = {
    "model_type": "gpt2",
    "n_layer": 96,
    "n_embd": 12288,
    "n_head": 96,
    "n_positions": 2048,
    "vocab_size": 51200,
}
ROUNDS = 5


def step(graph, dp):
    layout = Parallel(dp=dp, tp=4, pp=8, virtual_stages=12, zero=1, sequence_parallel=True)
    options = {"dtype": "bfloat16", "runtime": "megatron", "training": Training(micro_batch=1)}
    return estimate(graph, "h100-sxm", batch=64 * dp, parallel=layout, **options).fits


def main():
    bert, gpt = zoo.bert_base(), zoo.causal_lm(GPT_175B, seq=2048)
    calls = {"bert_base": lambda: estimate(bert, "h100-sxm").fits}
    calls |= {f"175B on {32 * dp:,} GPUs": partial(step, gpt, dp) for dp in (2, 16, 512)}
    best_s = dict.fromkeys(calls, float("inf"))
    for _, (name, call) in product(range(ROUNDS), calls.items()):
        start_s = process_time()
        call()
        best_s[name] = min(best_s[name], process_time() - start_s)
    for name, time_s in best_s.items():
        print(f"{name:<22}{time_s * 1e3:8.1f} ms{time_s / best_s['bert_base']:8.1f}")


if __name__ == "__main__":
    main()
