"""Rewrites results.csv, report.html and figures/ from what a study's folder holds.

example:
  jepa-readability report runs/quick
"""

import textwrap

from absl import flags

from jepa_readability.cli import options

ARGUMENTS = 1
FLAGS = options.FOLDER


def execute(values: flags.FlagValues, arguments: list[str], _: dict[str, str]) -> None:
    workdir = options.folder("report", values, arguments)
    from jepa_readability.report.page import kind_of, write_report

    page = write_report(workdir)
    if kind_of(workdir) in ("graph", "patches"):
        print(f"Report: {page}")
    else:
        print_results(workdir, with_page=True)


def print_results(workdir: str, with_page: bool) -> int:
    """Prints the summary table, and returns the number of failed runs."""
    from jepa_readability.audit.tables import printable
    from jepa_readability.report.factors import curves, per_image, results, tables
    from jepa_readability.report.factors.finding import finding
    from jepa_readability.training.workdir import Workdir

    folder = Workdir.open(workdir)
    table, failures = results.per_seed(results.read_results(folder)), results.failures(folder)
    particles, images = results.split(table)
    summary = tables.summary(particles)
    if not images.empty:
        print(textwrap.fill(per_image.LEGEND, 100), end="\n\n")
        print(per_image.summary(images).map(printable).to_string(index=False), end="\n\n")
    elif summary.empty:
        print("No noise-free score has been measured yet.")
    if not summary.empty:
        print("d is 0 for a constant guess and about 0.67 if perfect: median [range] over seeds.\n")
        print(summary.to_string(index=False), end="\n\n")
    for line in failures + tables.collapses(table):
        print(line)
    if not failures and (sentences := finding(curves.read_metrics(folder), folder.configs())):
        print(*(textwrap.fill(sentence, 100) for sentence in sentences), sep="\n", end="\n\n")
    if with_page:
        print(f"Report: {folder.path / 'report.html'}")
    return len(failures)
