"""Shows which runs of a study are waiting, running, stopped, done or failed.

example:
  jepa-readability status runs/quick
"""

from absl import flags

from jepa_readability.cli import folder_argument

ARGUMENTS = 1
CONFIGURABLE = False
define = folder_argument.define


def execute(values: flags.FlagValues, arguments: list[str], _: dict[str, str]) -> None:
    workdir = folder_argument.read("status", values, arguments)
    from jepa_readability.study.status import status

    print(status(workdir).to_string(index=False))
