"""Advice as the text that `print` and the command line show."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from textwrap import wrap
from typing import TYPE_CHECKING, Any

from costmodel.common.units import paragraphs, percent, plural, printable, seconds, size
from costmodel.estimator.peak_tensors import peak_tensors
from costmodel.estimator.result import Estimate
from costmodel.passes.training.options import Training
from costmodel.reports.text.estimate import conditions, title, warnings

if TYPE_CHECKING:
    from costmodel.planning.advice.result import Advice, AdviceRow

_WIDTH, _INDENT = 100, " " * 10
_MOST_TENSORS = 3


def advice_text(advice: Advice) -> str:
    estimate = advice.estimate
    memory = size(estimate.peak_memory_bytes) + ", which DOES NOT FIT" * (estimate.fits is False)
    heading = [f"{title(estimate)} ({conditions(estimate)}): {seconds(estimate.latency_s)}, {memory}"]
    sections = [warnings(estimate), heading, *(list(_row(advice, row)) for row in advice.rows)]
    if not advice.rows:
        sections.append([f"None of the {plural(advice.tried, 'change')} that were estimated gains 2%."])
    sections += [list(_peak(estimate)), [f"Note: {note}" for note in advice.notes]]
    return paragraphs(*sections)


def warning_lines(estimate: Estimate) -> str:
    return "\n".join(map(printable, warnings(estimate)))


def changed_options(before: Mapping[str, Any], after: Mapping[str, Any], joint: str = " ") -> str:
    """As keyword arguments. Empty where a list of nodes makes them too long to read."""
    before, after = ({**options, **_fields(options.get("training"))} for options in (before, after))
    after.pop("training", None)
    changed = [(name, value) for name, value in after.items() if repr(before.get(name)) != repr(value)]
    if any(isinstance(names, list) for names in dict(changed).get("edits", {}).values()):
        return ""
    return joint.join(f"{name}={value!r}" for name, value in changed)


def _fields(training: Any) -> dict[str, Any]:
    """Each has a flag of its own. A saved report has them as a dict."""
    if isinstance(training, dict):
        return training
    return vars(training if isinstance(training, Training) else Training())


def _row(advice: Advice, row: AdviceRow) -> Iterator[str]:
    yield from _wrapped(row.change + f" ({row.caution})" * bool(row.caution), f"{row.speedup:>7.2f}x  ")
    doubt = f", {percent(row.inaccurate_share)} inaccurate" * bool(row.inaccurate_share)
    fit = ", does not fit" * (row.fits is False) + ", fits" * bool(row.fits and not advice.estimate.fits)
    options = changed_options(advice.options, row.options)
    figures = f"{seconds(row.latency_s)}, {size(row.peak_memory_bytes)}{fit}{doubt}"
    yield f"{_INDENT}{figures}{f', with {options}' * bool(options)}"
    yield from _wrapped(row.why, _INDENT)


def _wrapped(text: str, lead: str) -> list[str]:
    whole_words = {"break_long_words": False, "break_on_hyphens": False}
    return wrap(printable(text), _WIDTH, initial_indent=lead, subsequent_indent=_INDENT, **whole_words)  # type: ignore[arg-type]


def _peak(estimate: Estimate) -> Iterator[str]:
    fullest = max(estimate.rows("memory"), key=lambda device: device.peak_bytes)
    tensors = [tensor for tensor in peak_tensors(estimate) if tensor.device == fullest.name]
    if tensors:
        live = f"{plural(len(tensors), 'tensor')} of {size(sum(tensor.bytes for tensor in tensors))}"
        yield f"At the memory peak there are {size(fullest.weight_bytes)} of weights, and {live}:"
    for tensor in tensors[:_MOST_TENSORS]:
        shape = f" {tensor.dtype}{list(tensor.shape)}" * bool(tensor.shape)
        held = f", held for {tensor.last_reader}" * bool(tensor.last_reader)
        yield f"{size(tensor.bytes):>10}  {tensor.name}{shape}{held}"
