"""Pretrained models from the Hugging Face hub, or from a folder. Their own code is never run."""

import contextlib
import importlib
from pathlib import Path
from typing import Any

from jepa_readability.runtime.errors import InputError, blaming, cause, list_names, require
from jepa_readability.runtime.files import local_path, read_json

_EXTRAS = {"timm": "timm"}


def need(package: str, purpose: str) -> Any:
    """An optional package, or a line that names its extra."""
    try:
        return importlib.import_module(package)
    except (ImportError, RuntimeError, OSError) as error:  # The last two if builds don't match.
        raise InputError(
            f"{purpose} needs {package} ({cause(error)}). Install it with: pip install "
            f"'jepa_readability[{_EXTRAS.get(package, 'hf')}]'."
        ) from error


def _loading(name: str) -> contextlib.AbstractContextManager:
    remedy = "Check the name, and the connection or the folder's files."
    return blaming(f"Can't load hf:{name}", remedy)


def _place(name: str) -> str:
    return str(local_path(name)) if local_path(name).is_dir() else name


def _json(name: str, file: str) -> dict:
    """One of a model's files, or nothing if it has none."""
    if (folder := local_path(name)).is_dir():
        path = folder / file
        return read_json(path, "Save the model again.", dict) if path.exists() else {}
    client = need("huggingface_hub", "A model from the hub")
    with _loading(name):
        try:
            return read_json(Path(client.hf_hub_download(name, file)), kind=dict)
        except client.errors.EntryNotFoundError:
            if file == "config.json":
                raise
            return {}


def is_timm(name: str) -> bool:
    require(name, "Name the model too, as in hf:facebook/dinov2-small.")
    config = _json(name, "config.json")
    require(config, f"{name} has no config.json. Name a folder that `save_pretrained` wrote.")
    return "architecture" in config and config.get("model_type") in (None, "timm_wrapper")


def image_processor(name: str) -> Any:
    """A transformers model's own, or None if it has none."""
    if not name:
        return None
    saved = _json(name, "preprocessor_config.json") or _json(name, "processor_config.json").get(
        "image_processor"
    )
    saved = saved or _json(name, "video_preprocessor_config.json")
    if not saved:
        return None
    transformers = need("transformers", "A Hugging Face model")
    kind = saved.get("image_processor_type") or saved.get("feature_extractor_type") or ""
    kind = kind.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
    with _loading(name):
        # Pillow's version needs no torchvision. Models without one, and those for video, take the
        # usual steps of resizing, cropping, rescaling and normalising.
        if own := getattr(transformers, f"{kind}Pil", None):
            return own.from_dict(saved)
        return transformers.BitImageProcessorPil.from_dict(
            {"do_center_crop": bool(saved.get("crop_size")), **saved}
        )


def timm_model(name: str, pretrained: bool = True) -> Any:
    timm = need("timm", "A timm model")
    source = "local-dir" if local_path(name).is_dir() else "hf-hub"
    with _loading(name):
        return timm.create_model(f"{source}:{_place(name)}", pretrained=pretrained)


def transformers_model(name: str) -> Any:
    transformers, config = need("transformers", "A Hugging Face model"), _json(name, "config.json")
    require(
        "auto_map" not in config or config.get("model_type") in transformers.CONFIG_MAPPING,
        f"hf:{name} brings code of its own, which is never run. If you trust it, load it in "
        "Python and pass the module to `probe`.",
    )
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would list the weights of an unused head.
    try:
        with _loading(name):
            model, report = transformers.AutoModel.from_pretrained(
                _place(name),
                trust_remote_code=False,
                weights_only=True,
                dtype="float32",
                output_loading_info=True,
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    unread = ("pooler.", "mask_token", "num_batches_tracked")
    missing = sorted(k for k in report["missing_keys"] if not any(part in k for part in unread))
    require(
        not missing,
        f"hf:{name} lacks the weights {list_names(missing)}, which would be random. Load it in "
        "Python with its own class, and pass the module to `probe`.",
    )
    return model
