"""Refusing flags that the rest of a command line would leave without effect."""

from collections.abc import Collection, Mapping

from absl import flags

from jepa_readability.runtime.errors import require


def given(values: flags.FlagValues) -> list[str]:
    """The flags on the command line, less switches that are turned off."""
    return [name for name in values if values[name].present and values[name].value is not False]


def refuse_empty(values: flags.FlagValues) -> None:
    """An unset shell variable must not stand for the default."""
    for name in given(values):
        require(values[name].value != "", f"--{name} is empty. Give it a value, or leave it out.")


def only(
    values: flags.FlagValues, mode: str, takes: Collection[str], overrides: Mapping[str, str]
) -> None:
    """Refuses `overrides`, and all flags but `mode` and those that it `takes`."""
    idle = [name for name in given(values) if name not in (mode, *takes)]
    idle += [f"config.{key}" for key in overrides]
    require(not idle, f"--{mode} has no use for --{', --'.join(idle)}. Leave out one or the other.")
