"""Audits embeddings from any framework for each kind of collapse.

One matrix is enough. With two, row i of `query` should also retrieve row i of `candidate`. FILE
holds one matrix, or arrays named as the flags below. Each such flag takes another key of FILE, a
file of its own, or FILE:KEY.

examples:
  jepa-readability audit embeddings.npy --label=classes.npy
  jepa-readability audit embeddings.npz --html=audit.html
  jepa-readability audit embeddings.safetensors --query=predicted --candidate=target --json
  jepa-readability audit query.npy candidate.npy --category=aspect.npy --fail_on_collapse
  jepa-readability audit episodes.npz --sequence
"""

import json
import sys

from absl import flags

from jepa_readability.cli import options
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import local_path

ARGUMENTS = 2
_COLLAPSED = 3  # The exit status. A mistake in the input gives 1.
_SOURCES = {
    "query": "Predictions: (rows, width), (instances, tokens, width) or a feature map.",
    "candidate": "Their targets, of the same shape.",
    "category": "Integers or strings per row. Queries compete within their category.",
    "instance": "Per row. An instance's other rows are no distractors.",
    "label": "Per row, a class or a multi-hot vector, for the probe and kNN. -1 is unlabelled.",
    "control": "The frozen inputs: a file with their query and candidate, or one matrix.",
    "reference": "The matrix in which hard pools are nearest, if not the control.",
    "group": "Per row. Hard pools are drawn from the gold item's group first.",
    "subject": "Per row, such as a patient, whose rows the probe's split keeps together; or none.",
    "split": "Per row: train, val or test, for the probe and kNN; or none.",
    "context": "What the queries were predicted from; a linear map tests it for identity.",
    "mask": "Per token or row: 1 where it is real, 0 for padding.",
}
FLAGS: options.Flags = {
    **{name: (str, purpose) for name, purpose in _SOURCES.items()},
    "sequence": (False, "FILE holds latents (episodes, steps, width), as of a world model."),
    "predictions": (str, "With --sequence: those of latents[:, 1:]."),
    "other_actions": (str, "With --sequence: the same, under another episode's actions."),
    "join": (str, "The column of ids that pairs the files' rows, or position."),
    "missing": (list, "The labels that mean unlabelled, in place of -1, NA and so on; or none."),
    "channel_axis": (int, "The axis of the width: 1 for (N, C, H, W), -1 for (N, H, W, C)."),
    "queries": (int, "How many rows ask; 4,000 if unset."),
    "seed": (0, "Of that sample, splits and bootstraps."),
    "json": (False, "Print JSON, not text."),
    "html": (str, "Also write a page with figures to this .html file."),
    "fail_on_collapse": (
        False,
        f"Exit with {_COLLAPSED} for any kind of collapse, or for a world model with no skill.",
    ),
}


def execute(values: flags.FlagValues, arguments: list[str], _: dict[str, str]) -> None:
    options.refuse_empty(values)
    result = (_of_sequences if values.sequence else _of_rows)(values, arguments)
    failures = ("collapsed", "copying", "unmatched") if values.sequence else ("collapsed",)
    if values.fail_on_collapse and result["verdict"] in failures:
        sys.exit(_COLLAPSED)


def _show(result: dict, as_json: bool) -> None:
    from jepa_readability.audit import describe

    print(json.dumps(result, allow_nan=False) if as_json else describe(result), flush=True)


def _of_sequences(values: flags.FlagValues, arguments: list[str]) -> dict:
    roles = ("predictions", "other_actions", "mask", "control")
    options.only(values, "sequence", (*roles, "seed", "json", "fail_on_collapse"), {})
    require(len(arguments) == 1, "Name one file: jepa-readability audit FILE.npz --sequence.")
    from jepa_readability.audit import audit_sequences
    from jepa_readability.audit.loading import load_sequences

    arrays = load_sequences(arguments[0], **{role: values[role].value for role in roles})
    _show(result := audit_sequences(**arrays, seed=values.seed), values.json)
    return result


def _of_rows(values: flags.FlagValues, arguments: list[str]) -> dict:
    for name in ("predictions", "other_actions"):
        require(not values[name].present, f"--{name} needs --sequence. Add that, or leave it out.")
    sources = {name: values[name].value for name in _SOURCES}
    named = values.query or values.candidate
    require(arguments or named, "Name the embeddings: jepa-readability audit FILE.npz.")
    title = " and ".join(local_path(path).name for path in arguments or [named])
    if len(arguments) == 2:
        require(not named, "Give two files, or --query and --candidate, but not both.")
        sources["query"], sources["candidate"] = arguments
    # The suffix also keeps a slip such as `--html embeddings.npz` from overwriting the input.
    require(
        values.html is None or local_path(values.html).suffix.lower() in (".html", ".htm"),
        f"--html must name an .html file, not {values.html!r}.",
    )
    from jepa_readability.audit import SelfTestError, audit, load
    from jepa_readability.runtime import devices

    arrays = load(arguments[0] if len(arguments) == 1 else None, join=values.join, **sources)
    devices.announce("float32, and float64 on the host for near ties")
    try:
        result = audit(
            **arrays,
            channel_axis=values.channel_axis,
            missing=values.missing or (),
            queries=values.queries,
            seed=values.seed,
        )
    except SelfTestError as error:
        sys.exit(f"error: {error}")
    _show(result, values.json)
    if values.html:
        from jepa_readability.report.audit import write_audit_page

        print(f"Page: {write_audit_page(result, values.html, title=title)}", file=sys.stderr)
    return result
