"""Finds the command, parses its flags, and turns a user's mistake into one line."""

import atexit
import contextlib
import gc
import importlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence

from absl import flags

from jepa_readability.runtime.errors import LOGGER, InputError, require
from jepa_readability.runtime.options import LISTING, spelt

# Each is a module with a docstring, `FLAGS` and `execute(flags, arguments, overrides)`.
# It may set `ARGUMENTS`, the most positional arguments that it takes, and `CONFIGURABLE`, to take
# `--config.KEY=VALUE`. They import the library late, so that help answers at once.
COMMANDS = {
    "run": "train seeds in parallel, probe them, and write a report",
    "simulate": "write labelled events to a file",
    "probe": "score and compare encoders, or embeddings from any framework",
    "audit": "check anyone's embeddings for collapse",
    "graph": "train and audit a Graph-JEPA on a corpus of papers, or on any graphs",
    "export": "write a run's encoder as one file",
    "status": "show how far each run of a study has come",
    "report": "redraw the page of a study's folder, or compare several",
}
_KINDS = {str: "string", int: "integer", bool: "bool", list: "list", tuple: "multi_string"}
_HELP = {"-h", "-help", "--help", "--helpfull", "--helpshort"}
_OVERRIDE = "--config."
_GC_THRESHOLD = 100_000
_LESS_MEMORY = {
    "run": "In training, lower plan.seeds_per_device or set plan.microbatch. In measuring, lower "
    "probe.events or probe.seeds.",
    "graph": "Give fewer --seeds at once, or lower train.batch or model.width in a new --workdir.",
}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    # Importing and tracing make millions of objects that stay, and Python would keep scanning them.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    warnings.showwarning = show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every encoding has σ or ₁.
    try:
        with spelt(as_flag), _showing_notes():
            _dispatch(words)
        sys.stdout.flush()  # Here, where a full disk still gets its one line.
    except (InputError, flags.Error) as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        sys.exit(141)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {where}{error.strerror or error}. Fix that and run the command again.")
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        remedy = _LESS_MEMORY.get(words[0], "Give it less input, or a machine with more memory.")
        sys.exit(f"error: Out of memory. {remedy}")
    except KeyboardInterrupt:
        print(
            "Interrupted. A study goes on from where it was if you run it again.", file=sys.stderr
        )
        sys.exit(130)


def as_flag(name: str, value: object) -> str:
    """How the library's messages name an argument or a config key, for a command's user."""
    if name == LISTING:
        return f"`{value} --list`"
    is_key = "." in name or name == "objective"  # The one key of `run` that has no section.
    flag = f"--config.{name}" if is_key else f"--{name}"
    if isinstance(value, dict):
        value = ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list):
        value = ",".join(value)
    return flag if value is None or value is True else f"{flag}={value}"


@contextlib.contextmanager
def _showing_notes() -> Iterator[None]:
    """Sends each of the library's notes to standard error, once."""
    shown = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.msg not in shown
        shown.add(record.msg)
        return new

    handler = logging.StreamHandler()
    handler.addFilter(is_new)
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False
    try:
        yield
    finally:
        LOGGER.removeHandler(handler)
        LOGGER.setLevel(logging.NOTSET)
        LOGGER.propagate = True


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _dispatch(words: list[str]) -> None:
    if not words or words[0] in {*_HELP, "help"}:
        print("usage: jepa-readability COMMAND [flags]\n")
        print("\n".join(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items()))
        print("\n`jepa-readability COMMAND --help` shows a command's flags and an example.")
        return
    name, *rest = words
    require(name in COMMANDS, f"Unknown command {name!r}. Use one of {', '.join(COMMANDS)}.")
    command = importlib.import_module(f"jepa_readability.cli.{name}")
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for flag, (default, purpose) in command.FLAGS.items():
        kind, default = (default, None) if isinstance(default, type) else (type(default), default)
        getattr(flags, f"DEFINE_{_KINDS[kind]}")(flag, default, purpose, flag_values=values)
    if _HELP.intersection(rest):
        listed = values.module_help(__name__).partition(":\n")[2]
        print(f"{command.__doc__}\nflags:\n{listed}")
        return

    rest, overrides = _take_overrides(values.read_flags_from_files(rest))
    configurable = getattr(command, "CONFIGURABLE", False)
    require(configurable or not overrides, f"`{name}` takes no --config.KEY flags.")
    arguments = values([name, *rest])[1:]
    stray = arguments[getattr(command, "ARGUMENTS", 0) :]
    require(not stray, f"Unexpected {' '.join(stray)}. Write flags as --name=a,b without spaces.")
    command.execute(values, arguments, overrides)


def _take_overrides(words: list[str]) -> tuple[list[str], dict[str, str]]:
    rest, overrides = [], {}
    remaining = iter(words)
    for word in remaining:
        if not word.startswith(_OVERRIDE):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
        overrides[key] = value if equals else next(remaining, "--")
        require(not overrides[key].startswith("--"), f"{word} needs a value: {word}=VALUE.")
    return rest, overrides
