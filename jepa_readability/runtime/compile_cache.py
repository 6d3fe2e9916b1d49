"""Keeping compiled programs on disk, so that a second start is quick."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import jax


def set_up() -> None:
    """Uses the user's cache folder or else our own, and none if that can't be written."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jepa_readability" / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    name = jax.config.values["jax_compilation_cache_dir"]
    if not name or "://" in name or not jax.config.values["jax_enable_compilation_cache"]:
        return
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=name).close()
    except OSError as error:
        # On a GPU, XLA's autotuner would stop the job at its first write.
        jax.config.update("jax_enable_compilation_cache", False)
        jax.config.update("jax_compilation_cache_dir", "")
        print(
            f"Compiled programs won't be kept, since {name} can't be written ({error.strerror}). "
            "JAX_COMPILATION_CACHE_DIR names another folder.",
            file=sys.stderr,
        )
    else:
        # A cache that can't be mended still works, as JAX compiles whatever it can't read.
        with contextlib.suppress(ImportError, OSError):
            drop_damaged(Path(name))


def drop_damaged(folder: Path) -> None:
    """Deletes new entries that were cut short, as by a killed job. JAX never replaces an entry."""
    from jax._src.compilation_cache import compress_executable, decompress_executable

    stamp = folder / ".checked"
    since = stamp.stat().st_mtime if stamp.exists() else 0
    stamp.touch()
    for entry in folder.glob("*-cache"):
        if entry.is_file() and entry.stat().st_mtime >= since:
            content = entry.read_bytes()
            try:
                decompress_executable(content)
            except Exception:  # Each compression library has its own kind.
                # Another environment may share the folder, and compress with another library.
                if content[:1] in (b"", compress_executable(b"")[:1]):
                    entry.unlink()
