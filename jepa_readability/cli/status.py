"""Shows which runs of a study are waiting, running, stopped, done or failed.

example:
  jepa-readability status runs/quick
"""

from absl import flags

from jepa_readability.errors import require

ARGUMENTS = 1
CONFIGURABLE = False


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The study's folder, if it isn't the argument.", values)


def execute(values: flags.FlagValues, arguments: list[str], _: dict[str, str]) -> None:
    workdir = arguments[0] if arguments else values.workdir
    require(workdir, "Name the study's folder: jepa-readability status DIR.")
    from jepa_readability.study.overview import status

    print(status(workdir).to_string(index=False))
