"""The `seethru` command: dispatches to a subcommand, and turns any failure into one line and an exit status."""

import gc
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Group, Parameter

from seethru import __version__
from seethru._cli.execution import configure_process
from seethru._cli.native_output import capture_native_output
from seethru._cli.terminal import (
    EXPECTED_ERRORS,
    format_error_message,
    print_error,
    print_json_document,
    print_log_records,
    suppress_messages,
)

_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2
_EXIT_INTERRUPTED = 130
_GLOBAL_FLAGS = {"--verbose": print_log_records, "--quiet": suppress_messages, "--json": print_json_document}
_FLAG_ALIASES = {"-q": "--quiet"}
_NEGATIVE_NUMBER_LIST_PATTERN = re.compile(r"-[\d.][\d.e+-]*[,:][\d.e+,: -]*")
# Their workers would inherit redirected descriptors, and a batch reports its errors in its table.
_MULTIPROCESS_COMMANDS = ("batch", "demo")
# Each command is the object of that name in commands/<name>.py, which is imported only when the command is used.
_COMMAND_GROUPS = {
    "Main jobs": {
        "clear": "Remove a reflection, a fence or passers-by from any capture.",
        "demo": "Run every job on generated scenes, with before and after images.",
        "separate": "Split photos taken through glass into the scene and its reflections.",
        "reveal": "Remove an occluder from a light field, a lens array's image or a sweep.",
        "view": "Run the main jobs in your browser.",
        "batch": "Run a job on every scene in a directory, on one machine or many.",
    },
    "Light fields": {
        "refocus": "Focus on one plane, or make a focal stack.",
        "disparity": "Measure the disparity and depth of each pixel.",
        "convert": "Store a light field in another layout, without loss.",
    },
    "Recognition and research": {
        "gallery": "Build, extend or list a gallery of known objects.",
        "recognize": "Identify a known object behind an occluder.",
        "simulate": "Capture an object and an occluder through a simulated lens array.",
        "reproduce": "Rerun the two papers' experiments.",
    },
    "Setup": {"completion": "Print the completion script for bash, zsh or fish."},
}


def build_app(requested_command: str = "") -> App:
    """Build the command tree without importing any command.

    Args:
        requested_command: The command whose help comes from its docstring. The others use `_COMMAND_GROUPS`.
    """
    app = App(
        name="seethru",
        help="Recover what is behind glass or an occluder from several captures of it.",
        version=__version__,
        default_parameter=Parameter(negative=()),
    )
    for title, commands in _COMMAND_GROUPS.items():
        group = Group.create_ordered(title)
        for index, (name, summary) in enumerate(commands.items()):
            help_text = None if name == requested_command else summary
            app.command(f"seethru._cli.commands.{name}:{name}", name=name, help=help_text, group=group, sort_key=index)
    app.register_install_completion_command(group=group, help="Install completion for the current shell.")
    app.meta.group_parameters = Group("Messages")
    app.meta.default(_describe_global_flags)
    return app


def _describe_global_flags(
    *, json: bool = False, quiet: Annotated[bool, Parameter(alias="-q")] = False, verbose: bool = False
) -> None:
    """Add the flags that `run_command_line` handles itself to the help of every command.

    Args:
        json: Print the result on stdout as one JSON object.
        quiet: Print no verdict, notices or progress. Errors are still printed.
        verbose: Print each processing stage's decisions, values and duration on stderr.
    """


def run_command_line(arguments: Sequence[str]) -> int:
    """Run one command line.

    Args:
        arguments: The command line, without the program's name.

    Returns:
        The exit status: 0 for success, 1 for a failure, 2 for a usage error and 130 for an interrupt.
    """
    tokens, flags = _extract_global_flags(arguments)
    # A leading space stops a list or range that starts with a negative number from being parsed as a flag.
    tokens = [f" {token}" if _NEGATIVE_NUMBER_LIST_PATTERN.fullmatch(token) else token for token in tokens]
    try:
        command, bound, _ = build_app(*tokens[:1]).parse_args(tokens, print_error=False, exit_on_error=False)
        if tokens[:1] == ["view"] and flags - {"--verbose"}:
            raise CycloptsError(msg="view prints the address of its page, so it takes neither --json nor --quiet.")
        with ExitStack() as stack:
            for flag in flags:
                stack.enter_context(_GLOBAL_FLAGS[flag]())
            return int(command(*map(_expand_wildcard_argument, bound.args), **bound.kwargs) or 0)
    except CycloptsError as error:
        print_error(f"error: {format_error_message(error)} See --help.")
        return _EXIT_USAGE_ERROR
    except EXPECTED_ERRORS as error:
        print_error(f"error: {format_error_message(error)}")
        return _EXIT_FAILURE
    except KeyboardInterrupt:
        print_error("interrupted; no partial output was left")
        return _EXIT_INTERRUPTED


def _extract_global_flags(arguments: Sequence[str]) -> tuple[list[str], set[str]]:
    """Return the arguments without the flags that every command takes, and those flags. `--` ends the options."""
    options_end = arguments.index("--") if "--" in arguments else len(arguments)
    options = [_FLAG_ALIASES.get(token, token) for token in arguments[:options_end]]
    tokens = [token for token in options if token not in _GLOBAL_FLAGS]
    return [*tokens, *arguments[options_end:]], _GLOBAL_FLAGS.keys() & options


def _expand_wildcard_argument(argument: object) -> object:
    """Expand the wildcards in a list of paths, and return any other argument unchanged."""
    if not (isinstance(argument, list) and any(isinstance(item, Path) for item in argument)):
        return argument
    from seethru._io.paths import expand_wildcards  # deferred, so that --help loads no NumPy

    return expand_wildcards(argument)


def _install_signal_handlers() -> None:
    """Make `kill` and a closed terminal remove partial output, as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup ignores SIGHUP
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


def main() -> None:
    """Run the command line in `sys.argv`, and exit with its status."""
    configure_process()
    _install_signal_handlers()
    tokens, flags = _extract_global_flags(sys.argv[1:])
    is_multiprocess = bool(tokens) and tokens[0] in _MULTIPROCESS_COMMANDS
    try:
        with capture_native_output(enabled=not (sys.flags.dev_mode or is_multiprocess)) as native_lines:
            status = run_command_line(sys.argv[1:])
        if status == 0 and "--quiet" not in flags:  # after a failure, the error message is more informative
            for line in native_lines:
                print_error(f"a library reported: {line}")
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        print_error(f"error: {format_error_message(error)}; this is a bug, and python -X dev -m seethru shows where")
        status = _EXIT_FAILURE
    gc.freeze()  # collecting cycles among Numba's objects at exit would take 0.1 s
    sys.exit(status)
