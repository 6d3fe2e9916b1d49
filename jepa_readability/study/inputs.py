"""Where the paths and names in a config become objects. Nothing else in a study opens them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jepa_readability.data.dataset import Dataset, Reading
from jepa_readability.data.factors import FactorChoice
from jepa_readability.data.files import read_dataset
from jepa_readability.data.plants import Plant, kind_of_plant, named_plant
from jepa_readability.data.simulated import CheckedSimulator, is_simulator
from jepa_readability.models.adapter import encoder_class
from jepa_readability.runtime.config import Keys, section
from jepa_readability.runtime.errors import InputError, blaming, require
from jepa_readability.runtime.files import local_path
from jepa_readability.runtime.options import arguments_of, option
from jepa_readability.runtime.user_code import is_custom, load_class
from jepa_readability.study.custom import fields_of, objective_class
from jepa_readability.study.start import Start

Data = Dataset | CheckedSimulator

FACTOR_KEYS = [f"data.{key}" for key in fields_of(FactorChoice)]
_READING_KEYS = [f"data.{key}" for key in fields_of(Reading)]
_SIMULATOR_KEYS = ["data.factors", "data.classes", "data.numbers", "data.strict"]


def factor_choice_of(keys: Mapping[str, Any]) -> FactorChoice:
    return FactorChoice(**section({k: keys[k] for k in FACTOR_KEYS if k in keys}, "data"))


def as_data_object(given: Any) -> Any:
    """A `Dataset` or a simulator. Anything else is taken for images with no more to say."""
    require(
        not (isinstance(given, type) and is_simulator(given)),
        "The simulator is a class. Give an instance of it.",
    )
    if isinstance(given, Dataset) or is_simulator(given):
        return given
    try:
        with arguments_of("Dataset"):
            return Dataset(given)
    except InputError as error:
        raise InputError(f"`data` can't be made a Dataset. {error}") from None


def open_data(keys: Keys, given: Any = None) -> Data:
    """The `given` dataset or simulator, or else what `data.path` names. Keys may be absent."""
    choice, path = factor_choice_of(keys), keys.get("data.path")
    if given is not None:
        require(not path, f"Give {option('data')} or {option('data.path')}, not both.")
        if isinstance(given, Dataset):
            return given
        return CheckedSimulator(given, type(given).__name__, choice)
    assert path
    require(not path.endswith(".py"), f"Name the simulator's class too, as {path}:Class.")
    if is_custom(path):
        cls, name = load_class(path), path.rpartition(":")[2]
        with blaming(f"{name}() failed"):
            simulator = cls(**section(keys, "simulator"))
        return CheckedSimulator(simulator, name, choice)
    reading = Reading(**section({k: keys[k] for k in _READING_KEYS if k in keys}, "data"))
    return read_dataset(local_path(path), reading, choice)


def keys_read_by_data(keys: Keys, given: Any = None) -> list[str]:
    """Those that `open_data` reads, with the same arguments."""
    if given is not None:
        return [] if isinstance(given, Dataset) else _SIMULATOR_KEYS
    if is_custom(keys["data.path"]):
        return ["data.path", *_SIMULATOR_KEYS, *(k for k in keys if k.startswith("simulator."))]
    return ["data.path", *FACTOR_KEYS, *_READING_KEYS]


class Inputs(NamedTuple):
    """What one setting's config names, opened.

    Attributes:
      data: the user's, or None for showers.
      plant: if there is one.
      encoder: its class, unless it is the built-in Transformer.
      objective: its class, unless the setting is a reference that isn't trained.
      start: the encoder that training starts from, if it isn't a new one.
    """

    data: Data | None = None
    plant: Plant | None = None
    encoder: type | None = None
    objective: type | None = None
    start: Start | None = None


@dataclasses.dataclass(frozen=True)
class Opener:
    """Opens the inputs of one sweep, whose settings share the data that they name alike.

    Attributes:
      data: a caller's `Dataset` or simulator, in place of `data.path`.
      plants: a caller's plants, which `plant.kind` and `plant.amplitude` then choose among.
    """

    data: Any = None
    plants: Sequence[Plant] = ()
    _opened: dict[tuple, Data] = dataclasses.field(default_factory=dict)
    _starts: dict[str, Start] = dataclasses.field(default_factory=dict)

    def open(self, keys: Keys) -> Inputs:
        module = keys.get("encoder.module")
        return Inputs(
            data=self._data(keys),
            plant=self._plant(keys["plant.kind"], keys["plant.amplitude"]),
            encoder=encoder_class(module) if module else None,
            objective=objective_class(keys["objective"]),
            start=self._start(keys["train.init"]),
        )

    def _start(self, path: str) -> Start | None:
        if path and path not in self._starts:
            self._starts[path] = Start.read(local_path(path))
        return self._starts.get(path)

    def _data(self, keys: Keys) -> Data | None:
        if self.data is None and not keys["data.path"]:
            return None
        read = {key: keys[key] for key in ("data.path", *keys_read_by_data(keys, self.data))}
        if (same := tuple(read.items())) not in self._opened:
            self._opened[same] = open_data(read, self.data)
        return self._opened[same]

    def _plant(self, kind: str, amplitude: float) -> Plant | None:
        for plant in self.plants:
            if (kind_of_plant(plant), plant.amplitude) == (kind, amplitude):
                return plant
        return named_plant(kind, amplitude) if kind else None
