"""The study folder that a command takes, as its argument or as the `--workdir` of `run`."""

from absl import flags

from jepa_readability.runtime.errors import require


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The study's folder, if it isn't the argument.", values)


def read(command: str, values: flags.FlagValues, arguments: list[str]) -> str:
    twice = arguments and values.workdir is not None
    require(not twice, "Name the study's folder once: as the argument, or with --workdir.")
    workdir = arguments[0] if arguments else values.workdir
    require(workdir, f"Name the study's folder: jepa-readability {command} DIR.")
    return workdir
