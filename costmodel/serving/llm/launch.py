"""The command line that starts an engine as a plan has it."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from costmodel.serving.llm.replica import Replica


class Flags(NamedTuple):
    #: The words before the model.
    start: str
    tp: str
    pp: str
    #: One that ends in "parallel" is a switch, which spreads the experts over all the tp cards.
    ep: str
    batched_tokens: str
    sequences: str
    length: str
    memory_share: str
    #: With its value.
    float8_cache: str
    #: Rounds a 16-bit checkpoint to float8 as it loads. Empty: it needs a quantised one.
    float8_on_load: str
    dtype: str
    no_cuda_graph: str
    #: Empty: it is on unless told.
    prefix_cache: str = ""
    #: Its limit on sequences is for each stage of a pipeline.
    counts_by_stage: bool = False


_VLLM = Flags(
    "vllm serve",
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
    "--enable-expert-parallel",
    "--max-num-batched-tokens",
    "--max-num-seqs",
    "--max-model-len",
    "--gpu-memory-utilization",
    "--kv-cache-dtype fp8",
    "--quantization fp8",
    "--dtype",
    "--enforce-eager",
)
FLAGS = {
    "vllm": _VLLM,
    "vllm-v0": _VLLM._replace(
        start="VLLM_USE_V1=0 vllm serve", prefix_cache="--enable-prefix-caching", counts_by_stage=True
    ),
    "sglang": Flags(
        "python -m sglang.launch_server --model-path",
        "--tp-size",
        "--pp-size",
        "--ep-size",
        "--chunked-prefill-size",
        "--max-running-requests",
        "--context-length",
        "--mem-fraction-static",
        "--kv-cache-dtype fp8_e4m3",
        "--quantization fp8",
        "--dtype",
        "--disable-cuda-graph",
    ),
    "tensorrt-llm": Flags(
        "trtllm-serve",
        "--tp_size",
        "--pp_size",
        "--ep_size",
        "--max_num_tokens",
        "--max_batch_size",
        "--max_seq_len",
        "--kv_cache_free_gpu_memory_fraction",
        "--kv_cache_dtype fp8",
        float8_on_load="",
        dtype="",
        no_cuda_graph="",
        counts_by_stage=True,
    ),
}


def needs_another_checkpoint(replica: Replica) -> bool:
    """Whether the planned weights are neither the checkpoint's nor what the engine can make of them."""
    deployment = replica.deployment
    stored = deployment.model.stored.format
    if deployment.precision.format == stored:
        return False
    return not (
        stored is None and deployment.quantization == "fp8" and FLAGS[deployment.runtime].float8_on_load
    )


def left_to_do(replica: Replica) -> Iterator[str]:
    """What the plan assumes and the command cannot say."""
    deployment = replica.deployment
    runtime, flags, parallel = deployment.runtime, FLAGS[deployment.runtime], deployment.parallel
    if needs_another_checkpoint(replica):
        yield f"{runtime} needs a checkpoint that is stored that way. Put its name in the command."
    if parallel.devices > deployment.layout.cluster.per_node:
        yield "A replica spans several nodes, which the engine must first be told to join."
    unsaid = {
        f"a {deployment.kv_dtype} cache": deployment.kv_dtype != "float8"
        and deployment.precision.kv_dtype != deployment.model.stored.kv_dtype,
        f"{deployment.dtype} activations": not flags.dtype
        and deployment.dtype != deployment.model.half_dtype,
        "running without CUDA graphs": not flags.no_cuda_graph and deployment.cuda_graph is False,
        f"ep={parallel.ep}": flags.ep.endswith("parallel") and 1 < parallel.ep < parallel.tp,
    }
    yield from (f"The command does not ask {runtime} for {what}." for what, holds in unsaid.items() if holds)


def command(replica: Replica, model: str) -> str:
    """Of one replica. An engine wants room for its whole context, so that is cut to the traffic's."""
    deployment, limits = replica.deployment, replica.limits
    flags, parallel = FLAGS[deployment.runtime], deployment.parallel
    length = 1 << replica.texts.longest.bit_length()
    if replica.cache.bytes_of(length) > limits.cache_bytes:
        length = replica.texts.longest + 1
    if deployment.runtime == "vllm-v0":  # It refuses a context longer than a step.
        length = min(length, limits.batched_tokens)
    rounds = deployment.precision.format != deployment.model.stored.format and not needs_another_checkpoint(
        replica
    )
    # vLLM refuses more sequences than a step has tokens, and no engine could run them.
    sequences = min(
        limits.sequences if flags.counts_by_stage else replica.max_sequences, limits.batched_tokens
    )
    words = [
        flags.start,
        shlex.quote(f"./{model}" if model.startswith("-") else model),
        f"{flags.tp} {parallel.tp}",
        f"{flags.pp} {parallel.pp}" * (parallel.pp > 1),
        (flags.ep if flags.ep.endswith("parallel") else f"{flags.ep} {parallel.ep}") * (parallel.ep > 1),
        flags.float8_on_load * rounds,
        flags.float8_cache * (deployment.kv_dtype == "float8"),
        f"{flags.dtype} {deployment.dtype}"
        * bool(flags.dtype and deployment.dtype != deployment.model.half_dtype),
        f"{flags.batched_tokens} {limits.batched_tokens}",
        f"{flags.sequences} {sequences}",
        f"{flags.length} {min(length, deployment.model.max_positions)}",
        f"{flags.memory_share} {deployment.memory_share:g}",
        flags.prefix_cache * bool(replica.texts.cached_share),
        flags.no_cuda_graph * (deployment.cuda_graph is False),
    ]
    return " ".join(filter(None, words))
