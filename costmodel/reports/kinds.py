"""The results that have reports."""

from typing import TypeAlias

import pandas as pd

from costmodel.common.errors import OptionError
from costmodel.estimator.result import Estimate
from costmodel.profiles.comparison import Comparison
from costmodel.profiles.profile import Profile

#: A DataFrame is a sweep's table.
Result: TypeAlias = Estimate | Profile | Comparison | pd.DataFrame
_TYPES = {"estimate": Estimate, "profile": Profile, "comparison": Comparison, "sweep": pd.DataFrame}
KINDS = tuple(_TYPES)
_SWEEP_COLUMNS = ("graph", "device", "latency_s")


def kind_of(result: object) -> str:
    if isinstance(result, pd.DataFrame) and (absent := [c for c in _SWEEP_COLUMNS if c not in result]):
        raise OptionError(f"This table lacks {', '.join(absent)}. Pass a sweep's table, with those columns.")
    for kind, result_type in _TYPES.items():
        if isinstance(result, result_type):
            return kind
    raise OptionError(
        f"A report is of an Estimate, a Profile, a Comparison or a sweep's table, not of {result!r:.60}."
    )
