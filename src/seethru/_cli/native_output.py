"""Capturing what compiled libraries print. LibRaw and OpenEXR write to the terminal and cannot be silenced."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_MAX_CAPTURED_BYTES = 1 << 12


@contextmanager
def capture_native_output(*, enabled: bool) -> Iterator[list[str]]:
    """Redirect the stdout and stderr file descriptors to a temporary file. Python's own output is unaffected.

    Args:
        enabled: If False, nothing is redirected. Nor is it if the streams are already replaced, as in a test.

    Yields:
        A list that receives the distinct captured lines when the block ends.
    """
    lines: list[str] = []
    has_original_streams = sys.stdout is sys.__stdout__ is not None and sys.stderr is sys.__stderr__ is not None
    with ExitStack() as stack:
        capture_file = None
        if enabled and has_original_streams:
            with suppress(OSError):  # no temporary directory is writable
                capture_file = stack.enter_context(tempfile.TemporaryFile())
        if capture_file is None:
            yield lines
            return
        descriptor = capture_file.fileno()
        with _redirect_descriptor("stdout", descriptor), _redirect_descriptor("stderr", descriptor):
            yield lines
        capture_file.seek(0)
        text = capture_file.read(_MAX_CAPTURED_BYTES).decode(errors="replace")
        lines += dict.fromkeys(filter(None, text.splitlines()))


@contextmanager
def _redirect_descriptor(stream_name: str, target_descriptor: int) -> Iterator[None]:
    """Point a standard stream's descriptor at `target_descriptor`, and Python's stream at the original destination."""
    stream = getattr(sys, stream_name)
    stream.flush()
    buffering = 1 if stream.line_buffering or stream.write_through else -1
    duplicate = os.fdopen(os.dup(stream.fileno()), "w", buffering, stream.encoding, stream.errors)
    with suppress(BrokenPipeError), duplicate:  # the reader may have exited, as with `| head`
        setattr(sys, stream_name, duplicate)
        os.dup2(target_descriptor, stream.fileno())
        try:
            yield
        finally:
            os.dup2(duplicate.fileno(), stream.fileno())
            setattr(sys, stream_name, stream)
