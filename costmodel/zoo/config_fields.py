"""The fields of a JSON config, each checked as it is asked for."""

import json
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

from costmodel.common.errors import FileError, GraphError, suggest
from costmodel.common.files import read_text

Choice = TypeVar("Choice")

MOST_SIZE = 2**40
#: Configs carry many keys that change no cost, so only one this like a missing field is a slip.
_MISSPELT_FROM = 0.9
#: Keys of real configs that are that near to another, and no slip.
_REAL_KEYS = """attention_bias attention_dropout mamba_hidden_act max_position_embeddings mlp_hidden_act
    moe_intermediate_size intermediate_size intermediate_size_mlp n_group n_groups num_experts
    original_max_position_embeddings layer_types mlp_layer_types num_kv_heads num_key_value_heads
    no_rope_layers sliding_window use_sliding_window sliding_window_size sliding_window_pattern
    _sliding_window_pattern shared_intermediate_size n_shared_experts num_shared_experts quantization
    quantization_config attention_head_dim num_hidden_layers layers_block_type mtp_layers_block_type
    hybrid_override_pattern mtp_hybrid_override_pattern num_local_experts"""


class _Object(dict[str, Any]):
    """A JSON object that remembers a key given twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def read_json(path: Path) -> Mapping[str, Any]:
    try:
        top = json.loads(read_text(path), object_pairs_hook=_Object)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not JSON ({error}). Give a Hugging Face config.json.") from error
    if not isinstance(top, _Object):
        raise FileError(f"{path} holds no JSON object. Give a Hugging Face config.json.")
    return top


class Fields:
    """A key that is absent has its default. One that is null is absent, and has none."""

    def __init__(self, place: str, given: Mapping[str, Any]) -> None:
        self.place = place
        self.defaults: Mapping[str, Any] = {}
        self._given: dict[str, Any] = {}
        self._twice: dict[str, Any] = {}
        self._asked: set[str] = set()
        for spelt, value in given.pairs if isinstance(given, _Object) else given.items():
            key = "_".join(str(spelt).lower().replace("-", " ").split())
            if key in self._given and self._given[key] != value:
                self._twice[key] = value
            self._given.setdefault(key, value)

    def __bool__(self) -> bool:
        return bool(self._given)

    def get(self, *keys: str) -> Any:
        """Of several names for one field, the first that is given."""
        self._asked.update(keys)
        for key in keys:
            if key in self._twice:
                first, second = self._given[key], self._twice[key]
                raise GraphError(
                    f"{self.place} gives {key} twice: {first!r:.40} and {second!r:.40}. Keep one."
                )
            if self._given.get(key) is not None:
                return self._given[key]
        return None if keys[0] in self._given else self.defaults.get(keys[0])

    def error(self, key: str, problem: str) -> GraphError:
        return GraphError(f"{self.place}: {key}: {problem}" + "." * (not problem.endswith("?")))

    def size(self, *keys: str, most: int = MOST_SIZE) -> int:
        if self.get(*keys) is None:
            self.check_spelling()
            raise self.error(keys[0], "it is missing")
        return self._whole(keys[0], self.get(*keys), 1, most)

    def count(self, *keys: str) -> int:
        """0 where it is absent."""
        value = self.get(*keys)
        return 0 if value is None else self._whole(keys[0], value, 0, MOST_SIZE)

    def size_or_none(self, *keys: str) -> int | None:
        return None if self.get(*keys) is None else self.size(*keys)

    def flag(self, *keys: str) -> bool:
        value = self.get(*keys)
        truth = {"true": True, "false": False}.get(value.strip().lower()) if isinstance(value, str) else value
        if value is not None and truth not in (True, False):
            raise self.error(keys[0], f"it must be true or false, not {value!r:.40}")
        return bool(truth)

    def share(self, *keys: str) -> float:
        value = self.get(*keys) or 0
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
            raise self.error(keys[0], f"it must be a number from 0 to below 1, not {value!r:.40}")
        return float(value)

    def word(self, *keys: str) -> str:
        value = self.get(*keys)
        if not isinstance(value, str | None):
            raise self.error(keys[0], f"it must be text, not {value!r:.40}")
        return (value or "").strip().lower()

    def choice(self, key: str, word: object, choices: Mapping[str, Choice]) -> Choice:
        if (found := choices.get(str(word).strip().lower())) is None:
            raise self.error(key, f"unknown value {word!r:.40}. {suggest(word, choices).rstrip('.')}")
        return found

    def items(self, *keys: str) -> list[Any] | None:
        value = self.get(*keys)
        if not isinstance(value, list | tuple | None):
            raise self.error(keys[0], f"it must be a list, not {value!r:.40}")
        return None if value is None else list(value)

    def inner(self, *keys: str) -> "Fields":
        """An object inside this one; an empty one where it is absent."""
        value = self.get(*keys)
        if not isinstance(value, Mapping | None):
            raise self.error(keys[0], f"it must be an object, not {value!r:.40}")
        return Fields(f"{self.place}: {keys[0]}", value or {})

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def check_spelling(self) -> None:
        """Against the fields that were asked for so far."""
        absent = sorted(self._asked - self._given.keys())
        for key in sorted(self._given.keys() - self._asked - set(_REAL_KEYS.split())):
            if near := get_close_matches(key, absent, n=1, cutoff=_MISSPELT_FROM):
                raise GraphError(f"{self.place}: unknown key {key!r}. Did you mean {near[0]!r}?")

    def _whole(self, key: str, value: Any, least: int, most: int) -> int:
        if isinstance(value, str) and value.strip().isdecimal() and len(value) < 40:
            value = int(value)
        is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        if isinstance(value, bool) or not is_whole or not least <= int(value) <= most:
            raise self.error(key, f"it must be a whole number from {least} to {most:,}, not {value!r:.40}")
        return int(value)
