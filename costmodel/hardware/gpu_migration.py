"""The terms that format-1 specs may hold and today's GPU model lacks, and what each becomes.

A spec keeps them as they were written. They are converted each time that it is used.
"""

from collections.abc import Iterator, Mapping

#: For an old term, the term that has its part and the factor between them. Of two, the later counts.
_RENAMED = {
    "compiled_call_us": ("entry_us", 1.0),
    "float32_reuse": ("reuse_bytes", 4.0),
    "tensor_reuse": ("reuse_bytes", 2.0),
    "softmax_rows_in_flight": ("rows_in_flight", 2.0),
    "norm_rows_in_flight": ("rows_in_flight", 0.5),
    "large_winograd_efficiency": ("winograd_efficiency", 1.0),
    "planar_batch_norm_cycles": ("batch_norm_cycles", 1.0),
    "rms_norm_cycles": ("norm_cycles", 1.0),
    "short_softmax_cycles": ("softmax_cycles", 1.0),
}
_POWERS = {"float32_watts": "plain_core_watts", "tensor_watts": "tensor_core_watts"}
#: The host's time for a kind of call, and the layer of software that it has beyond a pointwise one's.
_LAYERS = {"matmul_issue_us": "library_issue_us", "norm_issue_us": "layer_dispatch_us"}
#: What a spec without its own value of these had, when it was written.
_RELEASED = {"board_watts": 16.4, "issue_us": 7.22}
#: These named a misfit, or made no difference to measurements that were not fitted.
WITHOUT_SUCCESSOR = frozenset(
    """attention_efficiency batched_slowness batched_wide_tile boost conv_issue_us conv_latency_us
    dequantise_penalty eight_bit_efficiency eight_bit_latency_us exposed_writes kv_cache_latency_us
    layout_passes linear_issue_us long_row_kib long_row_penalty loop_overlap merged_groups_efficiency
    planar_grouped_efficiency pointwise_layout_passes tail_wave tensor_conv_efficiency
    tile_cycles view_issue_us""".split()  # noqa: SIM905
)
RETIRED = WITHOUT_SUCCESSOR.union(_RENAMED, _POWERS, _LAYERS, _RELEASED)


def current_values(values: Mapping[str, float], power_w: float | None) -> Mapping[str, float]:
    """`values` in today's terms. A term that is given by today's name keeps its value."""
    if RETIRED.isdisjoint(values):
        return values
    current = {name: value for name, value in values.items() if name not in RETIRED}
    return dict(_converted(values, power_w)) | current


def _converted(values: Mapping[str, float], power_w: float | None) -> Iterator[tuple[str, float]]:
    old = _RELEASED | dict(values)
    yield from ((new, old[name] * factor) for name, (new, factor) in _RENAMED.items() if name in old)
    # The cores had the power that the board left them, and now have the whole limit.
    left = 1 - min(old["board_watts"] / power_w, 0.5) if power_w else 1.0
    yield from ((new, old[name] / left) for name, new in _POWERS.items() if name in old)
    if "issue_us" in values:
        yield from {"driver_issue_us": old["issue_us"] * 2 / 3, "dispatch_us": old["issue_us"] / 3}.items()
    for name, new in _LAYERS.items():
        if old.get(name, 0.0) > old["issue_us"]:
            yield new, old[name] - old["issue_us"]
