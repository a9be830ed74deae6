"""The published runs of language models, each simulated once with the shipped terms.

A run's steps are kept as amounts of each term, so that a prediction under other terms is a sum over them.
"""

import sys
from typing import NamedTuple

import numpy as np

import costmodel
from costmodel.common.progress import progress_bar
from costmodel.estimator.llm.deployment import Deployment
from costmodel.hardware.engine_fit import ENGINE_TERMS, engine_terms
from costmodel.planning.generation import StaticBatch, estimate_batch
from costmodel.runtimes.engines.settings import ENGINES
from costmodel.serving import Concurrency
from costmodel.serving.llm.replica import Replica, Texts
from costmodel.serving.llm.simulation import LlmSimulation
from costmodel.serving.llm.step_times import Parts, StepTimes, part_of
from costmodel.timing.serving_step import factor_of, host_counts, kernel_shares

RUNTIMES = [*ENGINES, "pytorch"]
NAMES = list(ENGINE_TERMS)
#: The last column of a step's amounts is the time that no term changes.
COLUMN = {name: index for index, name in enumerate([*NAMES, "fixed"])}
SETUP = ["model", "device", "runtime", "quantization", "kv_dtype", "tp", "pp", "ep", "max_batched_tokens"]


class Case(NamedTuple):
    """One measured figure of a row. A rate is kept as its inverse, so that each is a time."""

    row: int
    figure: str
    measured: float
    predicted: float
    #: A row for each kind of step: its amounts on the device, and in launching; and how much it counts.
    busy: np.ndarray
    launching: np.ndarray
    weights: np.ndarray


class Amounts(StepTimes):
    """Step times as vectors, whose product with the terms is the time."""

    def parts_of(self, step):
        runtime, parts = self._deployment.runtime, np.zeros((4, len(COLUMN)))
        terms = engine_terms(runtime)
        parts[0, -1] = step.pipeline_s
        for task, count in step.tasks:
            work, part = task.kernel.work, part_of(task)
            if counts := host_counts(work):
                for name, amount in counts.items():
                    parts[[part, 3] if task.duration_s else [3], COLUMN[name]] += amount * count * 1e-6
            elif runtime not in ENGINES:
                parts[[part, 3], -1] += task.duration_s * count, task.issue_s * count
            elif task.duration_s:
                shares = kernel_shares(work, task.timing)
                unscaled_s = task.duration_s * count / factor_of(terms, shares)
                for name, share in (shares | {"fixed": 1 - sum(shares.values())}).items():
                    parts[part, COLUMN[name]] += share * unscaled_s
                parts[3, COLUMN["launch_us"]] += task.issue_s * count / terms["launch_us"]
        return Parts(*parts)


def static_cases(row, deployment, amounts):
    batch = StaticBatch(deployment, int(row.batch), row.prompt, row.generate)
    llm = estimate_batch(batch, batch.sequences)
    sizes, counts = zip(*batch.prefills, (batch.middle, 0), strict=True)
    parts = [amounts.parts_of(batch.step(size)) for size in sizes]
    steps = np.array([sum(p[:3]) for p in parts]), np.array([p.launching for p in parts])
    reading, decoding = np.array(counts, float), np.eye(len(sizes))[-1]
    figures = {
        "total_time": (row.total_time_s, llm.total_time_s, reading + (row.generate - 1) * decoding),
        "time_to_first_token": (row.time_to_first_token_s, llm.time_to_first_token_s, reading),
        "time_per_token": (row.time_per_token_s, llm.time_per_token_s, decoding),
    }
    for figure, (measured, predicted, weights) in figures.items():
        if measured > 0:
            yield Case(row.Index, figure, measured, predicted, *steps, weights)
    if row.peak_memory_gib > 0:
        yield Case(
            row.Index, "memory", row.peak_memory_gib, llm.peak_memory_bytes / 2**30, *steps, 0 * reading
        )


def lengths(mean, spread):
    return np.linspace(mean * (1 - spread), mean * (1 + spread), 101).round() if spread > 0 else mean


def simulated_cases(row, deployment, amounts):
    requests = int(row.requests if row.requests > 0 else 10 * row.batch)
    clients = requests if row.mode == "offline" else int(row.batch)
    texts = Texts.drawn(lengths(row.prompt, row.spread), lengths(row.generate, row.spread), 0.0)
    replica = Replica(deployment, texts, int(row.max_sequences) if row.max_sequences > 0 else None)
    if replica.shortfall:
        print(f"Row {row.Index} is refused: {replica.shortfall}", file=sys.stderr)
        return
    run = LlmSimulation(replica, Concurrency(clients, requests=requests))
    stretches, columns = run._servers[0].stretches, run._columns
    middle_s = np.array([s.start_s + s.duration_s / 2 for s in stretches])

    def spent(starts_s, ends_s, each):
        """What a second in each stretch adds to the mean over the requests."""
        times_s, changes = np.r_[starts_s, ends_s], np.r_[each, -each] / len(each)
        order = times_s.argsort()
        return np.r_[0, changes[order].cumsum()][np.searchsorted(times_s[order], middle_s)]

    kinds, like = {}, []
    for s in stretches:
        tokens = sum(size for size, _ in s.chunks)
        key = (len(s.chunks), *(round(4 * np.log2(size + 1)) for size in (s.decoding, s.context, tokens)))
        like.append(kinds.setdefault(key, (len(kinds), s))[0])
    pairs = [amounts.busy_and_launching(s.decoding, s.context, s.chunks) for _, s in kinds.values()]
    steps = tuple(np.array(column) for column in zip(*pairs, strict=True))
    send_s, first_s = columns["send_s"], columns["send_s"] + columns["time_to_first_token_s"]
    figures = {
        "throughput": (1 / row.output_tokens_per_s, 1 / run.output_tokens_per_s, 1.0),
        "time_to_first_token": (
            row.time_to_first_token_s,
            run.time_to_first_token_s,
            spent(send_s, first_s, np.ones(len(send_s))),
        ),
        "time_per_token": (
            row.time_per_token_s,
            run.time_per_token_s,
            spent(first_s, send_s + columns["latency_s"], 1 / np.maximum(columns["generate"] - 1, 1)),
        ),
    }
    for figure, (measured, predicted, share) in figures.items():
        if measured > 0:
            weights = np.bincount(like, share * np.array([s.steps for s in stretches], float))
            yield Case(row.Index, figure, measured, predicted, *steps, weights)


def run_rows(data, rows, datasheets):
    cases, setups = [], rows.groupby(SETUP, dropna=False)
    with progress_bar("setups", len(setups), None) as advance:
        for _, group in setups:
            first = group.iloc[0].replace({np.nan: None})
            device = costmodel.device(first.device)
            options = {
                "runtime": first.runtime,
                "quantization": first.quantization or "none",
                "kv_dtype": first.kv_dtype,
                "parallel": costmodel.Parallel(tp=first.tp, pp=first.pp, ep=first.ep),
                "max_batched_tokens": first.max_batched_tokens and int(first.max_batched_tokens),
            }
            config = data / "llm_configs" / f"{first.model}.json"
            deployment = Deployment(config, device.datasheet() if datasheets else device, options)
            amounts = Amounts(deployment)
            for row in group.itertuples():
                cases += (static_cases if row.mode == "static" else simulated_cases)(row, deployment, amounts)
            advance()
    shipped = np.array([[engine_terms(runtime)[name] for name in NAMES] for runtime in RUNTIMES])
    return cases, shipped
