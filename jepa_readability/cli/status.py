"""Shows which runs of a study are waiting, running, stopped, done or failed.

example:
  jepa-readability status runs/quick
"""

from absl import flags

from jepa_readability.cli import options

ARGUMENTS = 1
FLAGS = options.FOLDER


def execute(values: flags.FlagValues, arguments: list[str], _: dict[str, str]) -> None:
    workdir = options.folder("status", values, arguments)
    from jepa_readability.study.status import status

    print(status(workdir).to_string(index=False))
