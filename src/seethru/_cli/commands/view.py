"""`seethru view`: serve the browser viewer."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from seethru._cli.options import LightFieldOptions
from seethru._core.errors import require_extra


def view(
    *paths: Path,
    port: int = 0,
    browser: Annotated[bool, Parameter(negative="--no-browser")] = True,
    gallery: Path | None = None,
    field: LightFieldOptions = LightFieldOptions(),
) -> None:
    """Clear photos in your browser, on a page that only you can open.

    Args:
        paths: Photos, a directory of views or a video to start with. More can be dropped on the page.
        port: The port to listen on; 0 selects a free port.
        browser: Open the page immediately.
        gallery: Known objects, to identify a hidden one and to fill in what no view shows.
    """
    with require_extra("view", "The viewer"):
        from seethru._cli.viewer.server import serve_viewer
        from seethru._cli.viewer.state import LaunchOptions

    serve_viewer(LaunchOptions(paths, gallery, field), port, browser=browser)
