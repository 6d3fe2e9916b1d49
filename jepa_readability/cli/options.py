"""How a command declares its flags, and refuses those that would have no effect."""

from collections.abc import Collection, Mapping
from typing import Any

from absl import flags

from jepa_readability.runtime.errors import require

# By name: the default, or the type if there is none, and the help. A list is written as a,b and a
# tuple by repeating its flag.
Flags = dict[str, tuple[Any, str]]

PLANT = "KIND:AMPLITUDE[,...] to plant in the images: pattern, texture, bits or FILE.py:Class."
FOLDER: Flags = {"workdir": (str, "The study's folder, if it isn't the argument.")}


def folder(command: str, values: flags.FlagValues, arguments: list[str]) -> str:
    """The study's folder, which is the argument or else the flag in `FOLDER`."""
    twice = arguments and values.workdir is not None
    require(not twice, "Name the study's folder once: as the argument, or with --workdir.")
    workdir = arguments[0] if arguments else values.workdir
    require(workdir, f"Name the study's folder: jepa-readability {command} DIR.")
    return workdir


def given(values: flags.FlagValues) -> list[str]:
    """The flags on the command line, less switches that are turned off."""
    return [name for name in values if values[name].present and values[name].value is not False]


def refuse_empty(values: flags.FlagValues) -> None:
    """An unset shell variable must not stand for the default."""
    for name in given(values):
        is_empty = values[name].value in ("", []) or "" in _listed(values[name].value)
        require(not is_empty, f"--{name} is empty. Give it a value, or leave it out.")


def _listed(value: Any) -> list:
    return value if isinstance(value, list) else []


def only(
    values: flags.FlagValues, mode: str, takes: Collection[str], overrides: Mapping[str, str]
) -> None:
    """Refuses `overrides`, and all flags but `mode` and those that it `takes`."""
    idle = [name for name in given(values) if name not in (mode, *takes)]
    idle += [f"config.{key}" for key in overrides]
    require(not idle, f"--{mode} has no use for --{', --'.join(idle)}. Leave out one or the other.")
