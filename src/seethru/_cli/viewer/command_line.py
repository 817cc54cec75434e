"""Formatting the shell command that reproduces what the page shows."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from seethru._cli.commands.clear import ClearOptions
from seethru._cli.commands.refocus import RefocusOptions
from seethru._cli.options import flatten_options

_OPTION_DEFAULTS = flatten_options(ClearOptions()) | flatten_options(RefocusOptions())


def format_command_line(command: str, inputs: Sequence[Path], options: object, output: str) -> str:
    """Format a command for this system's shell.

    Args:
        command: The subcommand, such as "clear".
        inputs: Its input paths.
        options: Its options dataclass. Options with their default value are omitted.
        output: The value of `-o`.

    Returns:
        The quoted command line.
    """
    arguments = ["seethru", command, *map(_format_argument, inputs)]
    for name, value in flatten_options(options).items():
        if value == _OPTION_DEFAULTS.get(name):
            continue
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            arguments.append(flag)
        elif name == "grid":
            arguments += [flag, "x".join(map(str, value))]
        else:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else _format_argument(value)
            arguments += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return " ".join(map(_escape_windows_argument if os.name == "nt" else shlex.quote, [*arguments, "-o", output]))


def _format_argument(value: object) -> str:
    """Convert `value` to text, and prefix a path that would be parsed as a flag."""
    return f".{os.sep}{value}" if isinstance(value, Path) and str(value).startswith("-") else str(value)


def _escape_windows_argument(argument: str) -> str:
    """Quote for both cmd.exe and PowerShell, unless PowerShell would expand $ or ` inside double quotes."""
    if re.search(r'[$`"\u201c-\u201e]', argument):
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", argument) + "'"
    return argument if re.fullmatch(r"[\w.:\\/-]+", argument) else f'"{argument}"'
