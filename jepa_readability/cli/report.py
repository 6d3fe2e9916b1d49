"""Rewrites results.csv, report.html, figures/ and tables/ from what a study's folder holds.

Given several folders, it compares them on one page in --out, and writes nothing to them.

examples:
  jepa-readability report runs/quick
  jepa-readability report runs/narrow runs/wide --out=runs/compared
"""

import sys
import textwrap

from absl import flags

from jepa_readability.cli import options
from jepa_readability.runtime.errors import require

ARGUMENTS = sys.maxsize
FLAGS: options.Flags = {**options.FOLDER, "out": (str, "The folder for a comparison of several.")}


def execute(values: flags.FlagValues, arguments: list[str], _: dict[str, str]) -> None:
    workdir = options.folder("report", values, arguments)
    options.refuse_empty(values)
    require(all(arguments), "A folder's name is empty. Give it, or leave it out.")
    if len(arguments) > 1:
        require(values.out, "To compare folders, say where the page goes, with --out=DIR.")
        _compare(arguments, values.out)
        return
    require(values.out is None, "--out is for comparing folders. Name another, or leave it out.")
    from jepa_readability.report.page import kind_of, write_report

    page = write_report(workdir)
    if kind_of(workdir) in ("graph", "patches"):
        print(f"Report: {page}")
    else:
        print_results(workdir, with_page=True)


def _compare(workdirs: list[str], out: str) -> None:
    from jepa_readability.study.compare import compare

    def show(text: str) -> None:
        print("".join(c if c.isprintable() or c == "\n" else "?" for c in text), end="\n\n")

    comparison = compare(workdirs, out)
    if not comparison.differences.empty:
        show(f"Where the configs differ:\n{comparison.differences.to_string(index=False)}")
    for section in comparison.sections:
        show(f"{section.title}: median [range] over seeds.")
        show("\n".join([section.scores.to_string(index=False), *section.notes]))
    show(textwrap.fill(comparison.finding, 100))
    print(f"Report: {comparison.page}")


def print_results(workdir: str, with_page: bool) -> int:
    """Prints the summary table, and returns the number of failed runs."""
    from jepa_readability.audit.findings import printable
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
