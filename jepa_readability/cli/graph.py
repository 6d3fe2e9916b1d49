"""Trains Graph-JEPA on papers, sets it beside training-free ceilings, and audits its target.

Without --corpus it runs on a built-in synthetic corpus. Running the same command again resumes it.
--config.KEY=VALUE changes any config key; see --list.

With --tu it trains the original Graph-JEPA on any graphs, and classifies them beside controls.

examples:
  jepa-readability graph --workdir=runs/synthetic
  jepa-readability graph --corpus=papers.csv --columns=id=doi,method=Design --workdir=runs/papers
  jepa-readability graph --tu=MUTAG.zip --workdir=runs/mutag
"""

import json

from absl import flags

from jepa_readability.cli import options
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import local_path, write_json

CONFIGURABLE = True
FLAGS: options.Flags = {
    "workdir": (str, "The study's folder. Required."),
    "tu": (str, "Graphs to classify: a folder or .zip in the TU format."),
    "corpus": (str, "Papers, as .jsonl, .json, .csv, .tsv or .parquet."),
    "columns": (list, "The file's own column names, as OURS=THEIRS,..."),
    "sections": (
        list,
        "For lists of sentences and labels: LABEL=summary|method|result|claims|none.",
    ),
    "text_model": (str, "An ONNX model's hub name or folder; MiniLM."),
    "features": (str, "A file or a folder of arrays, by node type."),
    "write_texts": (str, "Write the texts to embed as JSON, and exit."),
    "settings": (list, "What to train: baseline,repaired,sealed."),
    "seeds": (list, "Training seeds: 1,2,3, or 1 if synthetic."),
    "steps": (str, "Short for --config.train.steps."),
    "json": (False, "Print JSON, not a table."),
    "list": (False, "List the settings and config keys, and exit."),
}


def execute(values: flags.FlagValues, _: list[str], overrides: dict[str, str]) -> None:
    pairs = [pair.partition("=") for pair in values.columns or []]
    require(all(theirs for *_, theirs in pairs), "Write --columns as OURS=THEIRS, such as id=doi.")
    columns = {ours.strip(): theirs for ours, _, theirs in pairs}
    require(len(columns) == len(pairs), "--columns names one of our columns twice. Keep one.")
    sections = dict(pair.rpartition("=")[::2] for pair in values.sections or [])
    require(values.workdir != "", "Name the study's folder with --workdir=DIR.")
    options.refuse_empty(values)
    if values.list:
        options.only(values, "list", (), overrides)
        _print_list()
        return
    if values.write_texts:
        others = {key: value for key, value in overrides.items() if key != "links"}
        options.only(values, "write_texts", ("corpus", "columns", "sections"), others)
        require(values.corpus, "--write_texts needs --corpus=FILE.")
        _write_texts(values, columns, sections, overrides.get("links", ""))
        return
    require(values.workdir, "Name the study's folder with --workdir=DIR.")
    twice = values.steps is not None and "train.steps" in overrides
    require(not twice, "--steps is short for --config.train.steps. Give only one of them.")
    overrides = overrides | ({} if values.steps is None else {"train.steps": values.steps})
    if values.tu:
        options.only(values, "tu", ("workdir", "seeds", "steps", "json"), {})
        from jepa_readability.graph.patches.study import run_tu

        results = run_tu(values.workdir, values.tu, seeds=values.seeds, overrides=overrides)
    else:
        from jepa_readability.graph.papers.study import run_graph

        results = run_graph(
            values.workdir,
            corpus=values.corpus,
            columns=columns,
            sections=sections,
            text_model=values.text_model,
            features=values.features,
            settings=values.settings,
            seeds=values.seeds,
            overrides=overrides,
        )
    from jepa_readability.study.kinds import open_report

    text, page = open_report(values.workdir).text(), local_path(values.workdir) / "report.html"
    print(json.dumps(results) if values.json else f"{text}\n\nReport: {page}")
    failures = " ".join(results["failures"])
    require(not failures, f"{failures} Try a lower train.learning_rate in a new --workdir.")


def _print_list() -> None:
    from jepa_readability.graph.papers.presets import KEYS, SETTINGS
    from jepa_readability.graph.patches.study import DEFAULTS

    print("settings, and what each changes:")
    for name, changes in SETTINGS.items():
        print(f"  {name:<28}", *(f"{key}={value}" for key, value in changes.items()))
    for title, keys in (("as the baseline has them", KEYS), ("with --tu", DEFAULTS)):
        lines = (f"{key} = {value}" for key, value in keys.items())
        print(f"\nconfig keys, {title}:", *lines, sep="\n  ")


def _write_texts(values: flags.FlagValues, columns: dict, sections: dict, links: str) -> None:
    from jepa_readability.graph.papers.corpus import read_corpus
    from jepa_readability.graph.papers.links import field_names, link_kinds

    papers = read_corpus(values.corpus, columns=columns, sections=sections)
    path = local_path(values.write_texts)
    require(not path.exists(), f"{path} exists. Name a new file for --write_texts.")
    texts = papers.texts() | (
        {"field": field_names(papers)} if "field" in link_kinds(links) else {}
    )
    write_json(path, texts)
    counts = ", ".join(f"{len(nodes):,} {kind}" for kind, nodes in texts.items())
    print(f"Wrote {counts} texts to {path}. Papers left out: {papers.left_out:,}.")
