"""The allowed values of options, and their validation.

This module imports no large library, so the command line can use it to print help quickly. The numeric validators
accept None, which selects an option's automatic value.
"""

import math
import re
from numbers import Integral, Real
from typing import Any, Literal, get_args

from seethru._core.errors import InputError

CaptureChoice = Literal["auto", "fixed", "flash", "mosaic", "two-sided", "moving"]
AnyCaptureChoice = Literal[CaptureChoice, "light-field"]
MethodChoice = Literal["auto", "linear", "cyclic"]
ObstructionChoice = Literal["auto", "reflection", "occluder"]
ToneChoice = Literal["auto", "srgb", "linear"]
RevealMethodChoice = Literal["auto", "recursive-pca"]
CombineChoice = Literal["mean", "median"]
StorageLayout = Literal["views", "tiles", "lenslets", "elemental"]
OutputFormat = Literal["png", "tiff", "jpeg"]
Grade = Literal["good", "fair", "poor"]
"""A result's `trust`."""

FORMAT_SUFFIXES = {"png": ".png", "tiff": ".tif", "jpeg": ".jpg"}


def validate_positive(**numbers: float | None) -> None:
    """Raise InputError unless each keyword argument is None or a finite number above zero."""
    for name, number in numbers.items():
        if number is not None and (
            isinstance(number, bool) or not isinstance(number, Real) or not 0 < number < math.inf
        ):
            raise InputError(f"{name} must be a positive number, not {number!r}")


def validate_positive_integer(**counts: int | None) -> None:
    """Raise InputError unless each keyword argument is None or an integer above zero."""
    for name, count in counts.items():
        if count is not None and (isinstance(count, bool) or not isinstance(count, Integral) or count < 1):
            raise InputError(f"{name} must be a positive whole number, not {count!r}")


def validate_choice(name: str, value: object, choices: Any) -> None:
    """Raise InputError unless `value`, given for the option `name`, is a member of the `Literal` type `choices`."""
    if not isinstance(value, str) or value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


def reject_unused_options(context: str, **options: object) -> None:
    """Raise InputError if an option that does not apply was set.

    Args:
        context: Completes the message "... does not apply", such as "to a light field".
        **options: The options by name. None and "auto" count as not set.
    """
    for name, value in options.items():
        if value is not None and not (isinstance(value, str) and value == "auto"):
            raise InputError(f"{name}={value!r} does not apply {context}; leave it out")


def parse_grid_shape(text: str) -> tuple[int, int] | None:
    """Return (rows, columns) from text such as "5x11", or None if the text has another format."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*[xX\N{MULTIPLICATION SIGN},]\s*(\d{1,9})\s*", text)
    return (int(match[1]), int(match[2])) if match else None
