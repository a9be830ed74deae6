"""`costmodel advise`."""

import json
from typing import Any

from costmodel.cli import common
from costmodel.cli.flag_groups import Given, with_option_flags
from costmodel.cli.parallel_flags import Layouts, with_parallel_flags
from costmodel.cli.training_flags import with_training_flags


@with_training_flags()
@with_parallel_flags
@with_option_flags()
def command(
    model: common.Model,
    device: common.DeviceName,
    fallback: common.Fallback = None,
    place: common.Place = None,
    as_json: common.AsJson = False,
    reports: common.Reports = None,
    training: Any = None,
    layouts: Layouts | None = None,
    *,
    options: Given,
) -> None:
    """Rank the changes that would make a model faster, each with its estimated gain and the reason."""
    from costmodel.planning.advice.search import advise

    where = common.with_fallback(device, fallback, place) | (layouts.options(device) if layouts else {})
    advice = advise(model, **where, **options, training=training)
    with common.then_written(advice, reports):
        print(json.dumps(advice.to_dict()) if as_json else advice)
