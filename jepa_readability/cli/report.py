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
    from jepa_readability.study.kinds import open_report

    report = open_report(workdir)
    page = report.write()
    print(f"{report.text()}\n\nReport: {page}")


def _compare(workdirs: list[str], out: str) -> None:
    from jepa_readability.study.kinds import compare_studies

    def show(text: str) -> None:
        print("".join(c if c.isprintable() or c == "\n" else "?" for c in text), end="\n\n")

    comparison = compare_studies(workdirs, out)
    if not comparison.differences.empty:
        show(f"Where the configs differ:\n{comparison.differences.to_string(index=False)}")
    for section in comparison.sections:
        show(f"{section.title}: median [range] over seeds.")
        show("\n".join([section.scores.to_string(index=False), *section.notes]))
    show(textwrap.fill(comparison.finding, 100))
    print(f"Report: {comparison.page}")
