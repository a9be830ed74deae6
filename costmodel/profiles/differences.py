"""The reasons why two results may not be of the same thing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from costmodel.estimator.result import Estimate
from costmodel.profiles.kernel_matching import (
    Group,
)
from costmodel.profiles.profile import Profile

#: Whose settings are known in full: another tool's file does not tell its precision.
_OWN_SOURCE = "measure"


def differences(estimate: Estimate, profile: Profile, groups: Sequence[Group]) -> Iterator[str]:
    if profile.runtime not in (None, estimate.runtime) and not _hides_compiler(estimate, profile):
        yield f"The runtime differs: {estimate.runtime} was estimated, {profile.runtime} was measured."
    if profile.threads and estimate.threads and profile.threads != estimate.threads:
        yield (
            f"The threads differ: {estimate.threads} estimated, {profile.threads} measured. "
            f"Estimate with threads={profile.threads}."
        )
    if difference := _tensor_shapes(estimate, profile) or _kernel_shapes(groups):
        yield f"The shapes differ: {difference}"
    if profile.source == _OWN_SOURCE:
        yield from _what_ifs(estimate, profile)
    estimated = {spec["kind"] == "cpu" for spec in estimate.specs.values()}
    measured = {device == "cpu" for device in profile.kernels["device"] if device}
    if len(measured) == 1 and measured.isdisjoint(estimated):
        where = "a CPU" if True in measured else "an accelerator"
        yield f"The device differs: {estimate.device_name} was estimated, but the profile ran on {where}."


def _hides_compiler(estimate: Estimate, profile: Profile) -> bool:
    """A PyTorch trace does not say whether the module was compiled."""
    return profile.source == "pytorch" and estimate.runtime == "pytorch-compile"


def _what_ifs(estimate: Estimate, profile: Profile) -> Iterator[str]:
    for option, usual, predicted, measured in (
        ("dtype", "float32", estimate.dtype, profile.dtype),
        ("weight_dtype", None, estimate.weight_dtype, None),
        ("layout", "channels_first", estimate.layout, profile.layout),
    ):
        if (predicted or usual) != (measured or usual):
            predicted, measured = predicted or "as stored", measured or "as stored"
            yield f"The {option} differs: estimated {predicted}, measured {measured}."


def _tensor_shapes(estimate: Estimate, profile: Profile) -> str | None:
    unlike = [row for row in estimate.rows("tensors") if profile.shapes.get(row.name, row.shape) != row.shape]
    if not unlike:
        return None
    first, others = unlike[0], f", and {len(unlike) - 1} more differ" * (len(unlike) > 1)
    return (
        f"{first.name!r} was estimated as {first.shape} and measured as {profile.shapes[first.name]}"
        f"{others}. Estimate with shapes=profile.shapes."
    )


def _kernel_shapes(groups: Sequence[Group]) -> str | None:
    """Blocked layouts pad a few kernels differently, so it takes most of the time to tell."""
    pairs = [
        (group.predicted[0], group.measured[0])
        for group in groups
        if len(group.predicted) == len(group.measured) == 1
        and group.predicted[0].output_shapes
        and group.measured[0].output_shapes
    ]
    unlike = [(a, b) for a, b in pairs if prod(a.output_shapes[0]) != prod(b.output_shapes[0])]
    if 2 * sum(b.time_s for _, b in unlike) <= sum(b.time_s for _, b in pairs):
        return None
    predicted, measured = unlike[0]
    return (
        f"{measured.name!r} was estimated to give {predicted.output_shapes[0]} and gave "
        f"{measured.output_shapes[0]}. Estimate with the sizes that were run."
    )
