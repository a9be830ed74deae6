"""From the public measurements to the fitted values that ship, and predictions for rows left out."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import tomli_w
from numpy.typing import NDArray

from costmodel.calibration.gpu.derivatives import Floats
from costmodel.calibration.gpu.predictor import Mask, Predictor
from costmodel.calibration.gpu.public_data import ModelTiming, PublicData, read_public_data
from costmodel.calibration.gpu.solver import Fitted, fit_levels
from costmodel.common.errors import FileError
from costmodel.common.files import PathLike, write_text
from costmodel.hardware.gpu_fit import Spreads
from costmodel.timing.gpu.terms import DEFAULTS_FILE

#: The share of left-out models that an interval is to hold.
_COVERAGE = 0.88
#: Families, and cards, are dealt into this many groups. The fits of a group share their starting point.
_GROUPS = 3
_DATA = "public timings from NeuSight, aiconfigurator, Vidur, DeepBench, LLMCompass and timm"


class Folds:
    """Fits to the public data, each without one part of it."""

    def __init__(self, data: PublicData) -> None:
        self.data = data
        self._predictor = Predictor(data.observations(), data.devices)
        self._families = np.array([""] * len(data.fitted_kernels) + [row.family for row in data.images])
        self._cards = np.array(list(data.devices))[self._predictor.cards]
        self._fits: dict[bytes, Fitted] = {}

    def without(self, family: str | None = None, card: str | None = None) -> Fitted:
        """A fit begins at one that leaves out still more, so nothing of what it leaves out reaches it."""
        kept: Mask = (self._families != family) & (self._cards != card)
        if family in self._families:
            fewer = kept & ~_group_of(family, self._families)
        else:
            fewer = kept & ~_group_of(card, self._cards)
        return self._fit(kept, None if kept.all() else self._fit(fewer))

    def _fit(self, kept: Mask, guess: Fitted | None = None) -> Fitted:
        if (key := kept.tobytes()) not in self._fits:
            self._fits[key] = fit_levels(self._predictor.only(kept), guess)
        return self._fits[key]

    def family_left_out(self, rows: Sequence[ModelTiming]) -> Floats:
        return self.data.ratios(rows, lambda row: self.without(row.family).standalone(row.device))

    def card_left_out(self, rows: Sequence[ModelTiming]) -> Floats:
        """Neither the card nor the model's family, on any card, is fitted."""
        return self.data.ratios(rows, lambda row: self.without(row.family, row.device).standalone(row.device))


def _group_of(name: str | None, labels: NDArray[np.str_]) -> Mask:
    """The rows whose label is dealt into the same group as `name`."""
    names = sorted(set(labels.tolist()) - {""})
    return np.isin(labels, names[names.index(name) % _GROUPS :: _GROUPS] if name in names else [])


def spread(ratios: Iterable[float]) -> float:
    """The factor, up and down, within which most of the `ratios` lie."""
    return round(float(np.exp(np.quantile(np.abs(np.log(list(ratios))), _COVERAGE))), 3)


def fit_catalog(data_folder: PathLike, specs_folder: PathLike) -> list[Path]:
    """Rewrite the GPU defaults and the `[fitted]` table of each card with data. Returns the files."""
    if not Path(specs_folder, DEFAULTS_FILE).parent.is_dir():
        raise FileError(f"{specs_folder} is not a folder of specs: it has no defaults/. Give device_specs.")
    folds = Folds(read_public_data(data_folder))
    images, transformers = folds.data.images, folds.data.transformers
    unseen, no_card = folds.family_left_out(images), folds.card_left_out([*transformers, *images])
    return write_specs(folds.without(), spreads_of(unseen, no_card), specs_folder)


def spreads_of(family_left_out: Iterable[float], card_left_out: Iterable[float]) -> Spreads:
    return Spreads(measured_card=spread(family_left_out), datasheet_card=spread(card_left_out))


def write_specs(fitted: Fitted, spreads: Spreads, specs_folder: PathLike) -> list[Path]:
    defaults = fitted.defaults.model_copy(update={"data": _DATA, "spreads": spreads})
    written = [write_text(Path(specs_folder, DEFAULTS_FILE), tomli_w.dumps(defaults.model_dump(mode="json")))]
    for name, device in fitted.devices.items():
        fit = device.fitted and device.fitted.model_copy(update={"data": _DATA})
        written.append(device.replace(fitted=fit).save(Path(specs_folder, f"{name}.toml")))
    return written
