"""The commands by name. Each module imports what it needs only when its command runs."""

import typer

from costmodel.cli import (
    advise,
    chips,
    compare,
    devices,
    ensemble,
    estimate,
    llm,
    measure,
    refine,
    serving,
    sweep,
    train,
)
from costmodel.cli.guard import GuardedCommand

app = typer.Typer(
    help="How long an ML graph takes on a device, why, and whether it fits, without running it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("estimate")(estimate.estimate_command)
app.command("advise")(advise.command)
app.command("devices")(devices.devices_command)
app.command("calibrate")(devices.calibrate_command)
app.command("fit")(devices.fit_command)
app.command("fit-catalog")(devices.fit_catalog_command)
app.command("measure")(measure.command)
app.command("profile")(measure.read_command)
app.command("compare")(compare.command)
app.command("refine")(refine.command)
app.command("sweep")(sweep.command)
app.command("size")(chips.size_command)
app.command("pipeline")(chips.pipeline_command)
app.command("train")(train.command)
app.command("llm")(llm.estimate_command)
serving.app.command("ensemble")(ensemble.command)
serving.app.command("simulate-llm")(llm.simulate_command)
serving.app.command("plan-llm")(llm.plan_command)
app.add_typer(serving.app, name="serving")
app.command("report")(estimate.report_command)

for registered in (*app.registered_commands, *serving.app.registered_commands):
    registered.cls = GuardedCommand
