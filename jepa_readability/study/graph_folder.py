"""Ties a graph study's folder to one corpus, and each setting's work to its config."""

import contextlib
import functools
from collections.abc import Iterator

from jepa_readability.errors import require
from jepa_readability.study import records
from jepa_readability.study.graph_results import REFERENCES
from jepa_readability.study.graph_settings import IMPLIED, GraphSetting
from jepa_readability.training import RunFolder
from jepa_readability.training.workdir import Workdir

_CORPUS = "corpus.json"
_NEW_FOLDER = "Use a new --workdir."


@contextlib.contextmanager
def reserving(folder: Workdir, identity: dict, settings: list[GraphSetting]) -> Iterator[None]:
    """Keeps the folder for this corpus during the block, and then stores the settings' configs.

    If the block fails, as with a mistyped text model, a new folder is free again.
    """
    with folder.locked():
        _reserve(folder, identity, settings)
    try:
        yield
    except BaseException:
        with folder.locked():
            if not _in_use(folder):
                (folder.path / _CORPUS).unlink(missing_ok=True)
        raise
    with folder.locked():
        _reserve(folder, identity, settings)
        for setting in settings:
            records.store_config(folder, setting.name, setting.config, IMPLIED)
        records.complete_configs(folder, IMPLIED)


def confirm(folder: Workdir, setting: GraphSetting) -> None:
    """Refuses a setting whose stored config is another."""
    path = folder.setting(setting.name) / "config.json"
    records.check_unchanged(path, setting.config, IMPLIED, _NEW_FOLDER)


def guarded_run(folder: Workdir, setting: GraphSetting, seed: int) -> RunFolder:
    """A run that can be locked for training only while the stored config is the setting's."""
    return records.guarded(folder, setting.name, seed, functools.partial(confirm, folder, setting))


def _in_use(folder: Workdir) -> bool:
    results = (folder.path / name for name in (REFERENCES, "graph.json"))
    return bool(folder.configs()) or any(path.exists() for path in results)


def _reserve(folder: Workdir, identity: dict, settings: list[GraphSetting]) -> None:
    marker = folder.path / _CORPUS
    require(folder.kind() != "showers", f"{folder.path} holds a study of showers. {_NEW_FOLDER}")
    require(
        marker.exists() or not _in_use(folder),
        f"{marker} is missing, so nothing says which papers the results are of. Restore it, or "
        "use a new --workdir. `report` works without it.",
    )
    remedy = f"The folder is for a study of other papers or features. {_NEW_FOLDER}"
    records.check_unchanged(marker, identity, {}, remedy)
    for setting in settings:
        if folder.has_work(setting.name):
            confirm(folder, setting)
    records.store(marker, identity, {})
