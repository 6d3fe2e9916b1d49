"""Rewrites results.csv, report.html and figures/ from what a study's folder holds.

example:
  jepa-readability report runs/quick
"""

from absl import flags

from jepa_readability.errors import require

ARGUMENTS = 1
CONFIGURABLE = False


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The study's folder, if it isn't the argument.", values)


def execute(values: flags.FlagValues, arguments: list[str], _: dict[str, str]) -> None:
    workdir = arguments[0] if arguments else values.workdir
    require(workdir, "Name the study's folder: jepa-readability report DIR.")
    from jepa_readability.report.page import write_report

    write_report(workdir)
    print_results(workdir, with_page=True)


def print_results(workdir: str, with_page: bool) -> int:
    """Prints the summary table, and returns the number of failed runs."""
    from jepa_readability.report import results
    from jepa_readability.training.workdir import Workdir

    folder = Workdir.open(workdir)
    summary, failures = results.summary(results.read_results(folder)), results.failures(folder)
    if summary.empty:
        print("No noise-free score has been measured yet.")
    else:
        print("d is 0 for a constant guess and about 0.67 if perfect: median [range] over seeds.\n")
        print(summary.to_string(index=False), end="\n\n")
    for line in [*failures, *([f"Report: {folder.path / 'report.html'}"] if with_page else [])]:
        print(line)
    return len(failures)
