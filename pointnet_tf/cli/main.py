"""The `pointnet` command."""

import contextlib
import dataclasses
import io
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from pointnet_tf.cli import flags
from pointnet_tf.commands import startup
from pointnet_tf.config import commands
from pointnet_tf.config.base import Settings
from pointnet_tf.errors import Interrupted, UserError, summarize_error


@dataclasses.dataclass(frozen=True)
class Command:
    """A subcommand.

    Attributes:
        function_name: Its function in `pointnet_tf.commands`, as `module:name`. It is imported only when it runs.
        settings_class: Its flags.
        argument_names: Its positional arguments. `FILE...` takes one or more, and one in brackets is optional.
        required_flags: The flags that it needs on the command line.
        needs_tensorflow: Whether it needs TensorFlow for every model.
    """

    function_name: str
    settings_class: type[Settings]
    argument_names: tuple[str, ...] = ()
    required_flags: tuple[str, ...] = ()
    needs_tensorflow: bool = True


COMMANDS = {
    "train": Command("train:train", commands.TrainSettings),
    "evaluate": Command("evaluate:evaluate", commands.EvaluateSettings, ("[MODEL]",), needs_tensorflow=False),
    "predict": Command(
        "predict:print_predictions", commands.PredictSettings, ("MODEL", "FILE..."), needs_tensorflow=False
    ),
    "convert": Command("convert:convert", commands.ConvertSettings, ("CHECKPOINT", "OUT.keras")),
    "export": Command("export:export", commands.ExportSettings, ("MODEL", "OUT")),
    "explain": Command("explain:explain", commands.ExplainSettings, ("MODEL", "FILE"), ("output",)),
}
_HELP_FLAGS = {"-h", "--help", "-help", "--helpfull", "--helpshort"}
_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def _format_overview() -> str:
    lines = ["usage: pointnet COMMAND ...", ""]
    for name, command in COMMANDS.items():
        first_sentence = str(command.settings_class.__doc__).split(". ")[0].rstrip(".")
        lines.append(f"  {name:<9} {first_sentence}")
    lines += [
        "",
        "MODEL is a .keras file, a run directory or a TF1 checkpoint; for predict and evaluate, also an export.",
    ]
    return "\n".join([*lines, "`pointnet COMMAND --help` lists the flags."])


def _run_command(name: str, arguments: Sequence[str]) -> None:
    if name not in COMMANDS:
        raise UserError(f"there is no command {name!r}; choose from {', '.join(COMMANDS)}")
    command = COMMANDS[name]
    usage = " ".join(["usage: pointnet", name, *command.argument_names, "[flags]"])
    if _HELP_FLAGS & set(arguments):
        print(usage, flags.format_help(command.settings_class), sep="\n\n")
        return
    options, values = flags.parse_flags(command.settings_class, arguments)
    positional_arguments: list[Any] = list(values)
    if "FILE..." in command.argument_names and len(values) > 1:
        positional_arguments = [values[0], values[1:]]
    required_count = sum(not argument.startswith("[") for argument in command.argument_names)
    if not required_count <= len(positional_arguments) <= len(command.argument_names):
        raise UserError(
            f"expected {len(command.argument_names)} arguments, found {' '.join(values) or 'none'}; {usage}"
        )
    if missing_flags := [flag for flag in command.required_flags if flag not in options]:
        raise UserError(f"{name} needs --{missing_flags[0]}; see --help")
    if "[MODEL]" in command.argument_names and values and "model_path" in options:
        raise UserError(f"both {values[0]} and --model_path name the model; pass one")
    command.settings_class(**options)  # Rejects an invalid value before TensorFlow loads.
    if command.needs_tensorflow:
        startup.import_tensorflow()
    pkgutil.resolve_name(f"pointnet_tf.commands.{command.function_name}")(*positional_arguments, **options)


@contextlib.contextmanager
def _raise_on_termination() -> Iterator[None]:
    """Convert SIGTERM and SIGHUP to an exception, so that temporary files are removed as after Ctrl-C."""

    def raise_interrupted(signal_number: int, frame: object) -> None:
        raise Interrupted(f"Stopped by {signal.Signals(signal_number).name}", signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
    signal_numbers = [
        signal_number
        for signal_number in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    for signal_number in signal_numbers:
        signal.signal(signal_number, raise_interrupted)
    try:
        yield
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`, by default the process's arguments. Invalid input exits with a one-line message."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may not cover the user's names.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if name in _HELP_FLAGS:
            print(_format_overview())
            return
        with _raise_on_termination(), startup.allow_process_settings():
            _run_command(name, arguments)
            sys.stdout.flush()
    except BrokenPipeError:  # As when the output is piped into `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except UserError as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))
    except OSError as error:
        sys.exit(f"error: {summarize_error(error)}")
    except MemoryError:
        sys.exit("error: out of memory; use smaller files, or a lower --batch_size or --num_point")
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        sys.exit(128 + interruption.signal_number)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
