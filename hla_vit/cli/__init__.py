"""The `hla-vit` command. Each subcommand is a module, imported only when it runs."""

import atexit
import gc
import io
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

import hla_vit
from hla_vit import plugins
from hla_vit.errors import UserError
from hla_vit.text import printable, without_secrets

COMMANDS = {
    "pack": "Pack a dataset into WebDataset shards",
    "verify": "Check every byte of a pack",
    "train": "Train, or resume, a run",
    "search": "Search for hyperparameters with Ray Tune",
    "sweep": "Train every combination of settings, seeds and folds",
    "reproduce": "Run the paper's experiments",
    "compare": "Set runs side by side, and test their differences",
    "eval": "Score a model on a pack",
    "predict": "Name the expression of each face in photos",
    "explain": "Draw where models look",
    "export": "Write a model as ONNX",
    "templates": "Write out the launcher and SLURM files",
}
_RESUMING = ("train", "search", "sweep", "reproduce")
_SECONDS_FOR_THE_FIRST_RANK = 3


def _usage() -> str:
    lines = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return f"usage: hla-vit COMMAND [options]\n\n{hla_vit.__doc__}\n\n{lines}\n\nEach command has --help."


def _dispatch(arguments: Sequence[str]) -> None:
    command, *rest = arguments or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(hla_vit.__version__ if command == "--version" else _usage())
    elif sys.platform == "win32":
        raise UserError(
            "hla-vit needs Linux or macOS. On Windows, run `wsl --install`, then install hla-vit inside WSL."
        )
    elif command in COMMANDS:
        import_module(f"hla_vit.cli.{command}").run(plugins.load_flagged(rest))
    else:
        raise UserError(f"There is no command '{command}'. Choose one of {', '.join(COMMANDS)}.")


def _has_peers() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_initialized() and distributed.get_world_size() > 1


def say_aside(text: str) -> None:
    """On standard error, so that a command's results can be piped."""
    print(printable(text), file=sys.stderr, flush=True)


def _say(text: str) -> None:
    say_aside(without_secrets(text))


def prepare_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For λ, or a class's name, in an ASCII locale.
    warnings.formatwarning = _format_warning
    sys.excepthook = lambda _, error, __: _say("".join(traceback.format_exception(error)).rstrip())
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for CPU tensors; torch reads it once.
    # torch's import makes a million lasting objects. Scanning them, then and at exit, takes a second.
    gc.set_threshold(20_000, 10, 100)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    gc.freeze()
    if "triton" in sys.modules:  # As the very last act, its bindings would list those objects as leaks.
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)  # Python's own messages still show.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    return f"warning: {without_secrets(str(message))}\n"


@contextmanager
def _ending_on_sigterm(command: str) -> Iterator[None]:
    """Turns SIGTERM into an exception, so that cleanup runs, and then into a message and status 143."""
    received = False

    def on_signal(*_: object) -> None:
        nonlocal received
        received = True
        sys.exit(128 + signal.SIGTERM)

    signal.signal(signal.SIGTERM, on_signal)
    try:
        yield
    except BaseException:  # Ray replaces an exception that passes through its compiled code.
        if not received:
            raise
        if os.environ.get("LOCAL_RANK", "0") == "0":
            _say("Stopped by SIGTERM." + (" The same command continues." if command in _RESUMING else ""))
        sys.exit(128 + signal.SIGTERM)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    prepare_process()
    try:
        with _ending_on_sigterm(arguments[0] if arguments else ""):
            _dispatch(arguments)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (UserError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # If the first rank fails alike, the launcher ends this one meanwhile, and the cause is said once.
            time.sleep(_SECONDS_FOR_THE_FIRST_RANK)
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}. Check the path and its permissions."
        _say(f"error: {message}")
        if _has_peers():
            # A collective may still be under way, and its thread would abort Python's shutdown.
            sys.stdout.flush()
            os._exit(1)
        sys.exit(1)
    except KeyboardInterrupt:
        _say("Interrupted.")
        sys.exit(128 + signal.SIGINT)
