"""Formatting messages for the page, which shows a suggested option as a link to its control."""

from seethru._cli.terminal import format_error_message
from seethru._core.errors import InputError, SeethruError

_CONTROL_DELIMITER = "\0"  # cannot occur in a file name; static/messages.js parses it
_CONTROL_NAMES = {"geometry": "rig"}  # keywords whose control has another name


def format_control(name: str, value: object) -> str:
    """Render a suggested option as a reference to a control of the page. This is an `OptionFormatter`.

    Args:
        name: The keyword argument's name.
        value: Its suggested value, or `...` for any value.

    Returns:
        `name` or `name=value`, between two delimiters.
    """
    if (name, value) == ("layout", "sweep"):
        name, value = "capture", "moving"
    assignment = "" if value is ... else f"={value}"
    return f"{_CONTROL_DELIMITER}{_CONTROL_NAMES.get(name, name)}{assignment}{_CONTROL_DELIMITER}"


def format_page_error(error: BaseException) -> str:
    """Return the message of `error` as one line, with its suggested options as references to controls."""
    if isinstance(error, SeethruError):
        error = InputError(error.format_message(format_control))
    return format_error_message(error)
