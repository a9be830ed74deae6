"""From the public measurements to the fitted values that ship, and predictions for rows left out."""

from collections.abc import Sequence
from pathlib import Path
from zlib import crc32

import numpy as np
import tomli_w

from costmodel.calibration.gpu.derivatives import Floats
from costmodel.calibration.gpu.intervals import Trial, spreads_of, trials_of
from costmodel.calibration.gpu.observation import Observation
from costmodel.calibration.gpu.predictor import Predictor
from costmodel.calibration.gpu.public_data import PublicData, read_public_data
from costmodel.calibration.gpu.solver import Fitted, fit_levels
from costmodel.common.errors import FileError
from costmodel.common.files import PathLike, write_text
from costmodel.hardware.gpu_fit import Spreads
from costmodel.timing.gpu.terms import DEFAULTS_FILE

#: Families are dealt into this many groups, and a group is left out together.
_FAMILY_GROUPS = 4
_DATA = "public timings of kernels and whole models; docs/accuracy.md names their sources"


class Folds:
    """Fits to the public data, each without one part of it."""

    def __init__(self, data: PublicData, more_models: Sequence[Observation] = ()) -> None:
        self.data = data
        observations = [*data.observations(), *more_models]
        self._predictor = self.predictor(observations)
        self._groups = np.array([_group_of(each.family) for each in observations])
        self._cards, self._sources = np.array([each.machine for each in observations]).T
        self.whole = fit_levels(self._predictor)
        self._fits = {np.ones(len(observations), bool).tobytes(): self.whole}

    def predictor(self, observations: Sequence[Observation]) -> Predictor:
        return Predictor(observations, self.data.devices, self.data.machines)

    def without(self, family: str = "", card: str | None = None, source: str | None = None) -> Fitted:
        """The search begins at the whole fit, less what that knows of `card` alone."""
        kept = (self._cards != card) & (self._sources != source)
        if family:
            kept &= self._groups != _group_of(family)
        if (key := kept.tobytes()) not in self._fits:
            self._fits[key] = fit_levels(self._predictor.only(kept), self.whole)
        return self._fits[key]

    def left_out(self, models: Sequence[Observation], cards: bool = False) -> Floats:
        """Predicted over measured, from a fit without each one's family; with `cards`, nor its card."""
        predictor, ratios = self.predictor(models), np.zeros(len(models))
        folds = [(_group_of(each.family), each.device if cards else None) for each in models]
        for fold, example in dict(zip(folds, models, strict=True)).items():
            own = np.array([each == fold for each in folds])
            values = self.without(example.family, fold[1]).typical_values
            ratios[own] = predictor.only(own).latencies_s(values) / predictor.measured_s[own]
        return ratios

    def small_batch_trials(self) -> list[Trial]:
        """Each row is estimated by a fit without its source."""
        return trials_of(self.data, lambda row: self.without(source=row.source).standalone(row.device))


def _group_of(family: str) -> int:
    return crc32(family.encode()) % _FAMILY_GROUPS if family else -1


def fit_catalog(data_folder: PathLike, specs_folder: PathLike) -> list[Path]:
    """Rewrite the GPU defaults and the `[fitted]` table of each card with data. Returns the files."""
    if not Path(specs_folder, DEFAULTS_FILE).parent.is_dir():
        raise FileError(f"{specs_folder} is not a folder of specs: it has no defaults/. Give device_specs.")
    folds = Folds(read_public_data(data_folder))
    images = folds.data.observe_models(folds.data.images)
    spreads = spreads_of(folds.left_out(images), folds.left_out(images, True), folds.small_batch_trials())
    return write_specs(folds.whole, spreads, specs_folder)


def write_specs(fitted: Fitted, spreads: Spreads, specs_folder: PathLike) -> list[Path]:
    defaults = fitted.defaults.model_copy(update={"data": _DATA, "spreads": spreads})
    written = [write_text(Path(specs_folder, DEFAULTS_FILE), tomli_w.dumps(defaults.model_dump(mode="json")))]
    for name, device in fitted.devices.items():
        if device.fitted:
            fit = device.fitted.model_copy(update={"data": _DATA})
            written.append(device.replace(fitted=fit).save(Path(specs_folder, f"{name}.toml")))
    return written
