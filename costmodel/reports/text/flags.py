"""A fix or an error as the command line spells it. The library words them as Python's keyword arguments."""

import ast
import re
import shlex
from collections.abc import Mapping

from costmodel.common.units import printable

#: What `costmodel estimate` calls the options that a fix may name.
ESTIMATE_FLAGS = {
    **{f"{name}s": f"--{name}" for name in ("dim", "shape", "value", "output", "edit")},
    **{
        name: f"--{name.replace('_', '-')}"
        for name in ("batch", "dtype", "weight_dtype", "runtime", "threads", "layout", "cuda_graph")
    },
    "host_cpu": "--host-cpu",
    **{
        name: f"--{name.replace('_', '-')}"
        for name in ("trainable", "micro_batch", "lora_rank", "lora_targets", "recompute", "fused_optimizer")
    },
}

_STRING = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_ENTRY = rf"({_STRING}): (\([^()]*\)|\[[^\[\]]*\]|\{{\d+: \d+\}}|[\w. -]+)"
#: Not inside a path, a quoted name or a flag's own value, nor the start of something longer.
_START = r"(?<![^\s(])(?<!--dim )(?<!--shape )(?<!--value )"
_END = r"(?=[\s:;,)]|\.(?:\s|$)|$)"
_ARGUMENT = re.compile(
    rf"{_START}(?P<option>[a-z_]+)="
    rf"(?:\{{(?P<entries>(?:{_ENTRY}(?:, )?)+)\}}|(?P<value>'[\w-]+'|True|False|\d+|){_END}|(?=\{{))"
)
_PLACEHOLDERS = {"(...)": "AxBx...", "[...]": "A,B,...", "True or False": "true or false"}


def as_flags(text: str, flags: Mapping[str, str] = ESTIMATE_FLAGS, *, is_error: bool = False) -> str:
    """`flags` has each option's flag. But in an error or after "with", `batch=8` only states a size."""

    def respelt(match: re.Match[str]) -> str:
        option, entries, value = match["option"], match["entries"], match["value"]
        if (flag := flags.get(option)) is None:
            return f"Python's {match[0]}" if option == "rules" else match[0]
        if entries:
            return " ".join(f"{flag} {_entry(*entry)}" for entry in re.findall(_ENTRY, entries))
        is_asked_for = is_error or option == "threads" or text[: match.start()].endswith("with ")
        if value is None or (value.isdigit() and not is_asked_for):
            return match[0]
        if value == "False":
            return f"--no-{flag[2:]}" if option == "cuda_graph" else f"no {flag}"
        return flag if value in ("", "True") else f"{flag} " + value.strip("'")

    if is_error and (leading := text.partition(": ")[0]) in flags:
        text = flags[leading] + text.removeprefix(leading)
    return _ARGUMENT.sub(respelt, text)


def _entry(quoted_name: str, value: str) -> str:
    """Safe to paste into a shell, whatever the model calls its tensors."""
    try:
        name = ast.literal_eval(quoted_name)
    except (SyntaxError, ValueError):
        name = quoted_name[1:-1]
    separator = "x" if value.startswith("(") else ","
    spelt = _PLACEHOLDERS.get(value) or separator.join(re.findall(r"[\w.-]+", value))
    return f"{shlex.quote(printable(name))}={spelt}"
