"""The errors that users see. Each message is one line that names the input and the cause."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

OptionFormatter = Callable[[str, object], str]
"""Renders a keyword argument's name and value for one interface. The value `...` stands for any value."""


def format_keyword(name: str, value: object) -> str:
    """Render an option as a Python keyword argument, such as `scene=2`, `capture="fixed"` or `grid=`."""
    if value is ...:
        return f"{name}="
    return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value!r}"


class SeethruError(Exception):
    """The base of every error that seethru raises on purpose.

    Attributes:
        message: The input and the cause, in one line.
        suggested_options: The keyword arguments that can resolve the error, by name.
    """

    def __init__(self, message: str = "", /, **suggested_options: object) -> None:
        super().__init__(message)
        self.message = message
        self.suggested_options = suggested_options

    def format_message(self, format_option: OptionFormatter = format_keyword) -> str:
        """Return the message, followed by the suggested options as `format_option` renders them."""
        options = ", ".join(format_option(name, value) for name, value in self.suggested_options.items())
        return f"{self.message} ({options})" if options else self.message

    def __str__(self) -> str:
        return self.format_message()


class InputError(SeethruError, ValueError):
    """An input or an option is unusable, ambiguous or past a stated limit."""


class OutputError(SeethruError, OSError):
    """A result could not be written, or would have replaced something."""


class MissingExtraError(SeethruError, ImportError):
    """The job needs an optional dependency that is not installed."""


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the import of an optional dependency, so that its absence names the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f'{purpose} needs the {extra} extra: pip install "seethru[{extra}]"') from error
