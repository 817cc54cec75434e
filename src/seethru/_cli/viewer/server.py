"""The viewer's HTTP routes, and the server that listens on the loopback interface.

The state routes reach only uploaded files and the paths on the command line. Each result route includes a run ID, and
returns status 410 once another run has replaced that one.
"""

import contextlib
import json
import mimetypes
import shutil
import signal
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import uvicorn
from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import FiniteFloat
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException as RoutingError
from starlette.requests import ClientDisconnect

from seethru._api.cleared import detect_frame_corners
from seethru._cli.options import list_option_paths
from seethru._cli.terminal import EXPECTED_ERRORS, print_result
from seethru._cli.viewer import downloads
from seethru._cli.viewer.editing import EditableResult
from seethru._cli.viewer.messages import format_control, format_page_error
from seethru._cli.viewer.models import EditRequest, ImageRequest, OptionsForm, UnitFraction
from seethru._cli.viewer.rendering import OCCLUDER_OVERLAY_COLOR, CornerCoordinates, LayerName
from seethru._cli.viewer.security import SameOriginMiddleware, TokenAuthMiddleware
from seethru._cli.viewer.state import LaunchOptions, ViewerState
from seethru._cli.viewer.uploads import FileRole, UploadTooLargeError
from seethru._core.errors import InputError
from seethru._io.paths import expand_wildcards
from seethru._io.preview import encode_outline_png, encode_preview_png

# Python reads media types from the Windows registry, where other programs change them, and browsers do not run a script
# that is served as text/plain.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_DOWNLOAD_WRITERS = {
    "image": downloads.write_displayed_image,
    "mask": downloads.write_brush_mask,
    "archive": downloads.write_result_archive,
}

state_router = APIRouter(prefix="/api")
result_router = APIRouter(prefix="/api/results/{run_id}")


async def _get_viewer_state(request: Request) -> ViewerState:
    return request.app.state.viewer_state


StateDependency = Annotated[ViewerState, Depends(_get_viewer_state)]


async def _get_current_result(run_id: str, state: StateDependency) -> EditableResult:
    if run_id != state.run_id or state.result is None:
        raise HTTPException(410, "that result was discarded, because the files or the options have changed")
    return state.result


ResultDependency = Annotated[EditableResult, Depends(_get_current_result)]
ImageQuery = Annotated[ImageRequest, Query()]


def _get_corners(result: ResultDependency, corners: Annotated[tuple[float, ...], Query()] = ()) -> CornerCoordinates:
    return result.history.find_state("corners", tuple(corners)).corners if corners else None


CornersDependency = Annotated[CornerCoordinates, Depends(_get_corners)]


@result_router.get("/image")
def get_image(result: ResultDependency, image_request: ImageQuery) -> Response:
    return _make_png_response(encode_preview_png(*result.render_image(image_request)))


@result_router.get("/description")
async def describe_image(result: ResultDependency, image_request: ImageQuery) -> Response:
    return _make_json_response(
        {"file_name": result.get_file_name(image_request), "command": result.format_commands(image_request)}
    )


@result_router.get("/layers/{name}")
def get_layer(
    result: ResultDependency, name: LayerName, corners: CornersDependency, stretched: bool = False
) -> Response:
    return _make_png_response(result.renderer.render_layer(name, corners, stretched=stretched))


@result_router.get("/masks/{name}")
def get_mask(result: ResultDependency, name: str, corners: CornersDependency) -> Response:
    mask = result.history.find_state("mask_name", name).mask
    assert mask is not None
    return _make_png_response(result.renderer.render_mask(mask, corners))


@result_router.get("/corners")
def get_frame_corners(result: ResultDependency) -> list[list[float]] | None:
    return detect_frame_corners(result.unadjusted_result)


@result_router.get("/foreground")
def get_foreground_overlay(result: ResultDependency, disparity: FiniteFloat) -> Response:
    return _make_png_response(
        encode_outline_png(result.output.require_focus_map().compute_nearer_mask(disparity), OCCLUDER_OVERLAY_COLOR)
    )


@result_router.get("/disparity")
def get_disparity(result: ResultDependency, x: UnitFraction, y: UnitFraction) -> float:
    return result.output.require_focus_map().estimate_disparity_at(x, y, result.focus_disparity, result.aperture)


@result_router.get("/downloads/{name}")
def download_file(
    state: StateDependency,
    result: ResultDependency,
    name: Literal["image", "mask", "archive"],
    image_request: ImageQuery,
) -> Response:
    directory = Path(tempfile.mkdtemp(dir=state.temp_directory))
    try:
        path = _DOWNLOAD_WRITERS[name](result, image_request, directory)
    except BaseException:
        shutil.rmtree(directory)
        raise
    return FileResponse(path, filename=path.name, background=BackgroundTask(shutil.rmtree, directory))


def _make_png_response(data: bytes) -> Response:
    return Response(data, media_type="image/png")


@state_router.get("/state")
async def get_state(state: StateDependency) -> Response:
    return _make_json_response(state.serialize_state())


@state_router.put("/uploads/{upload_id}/{role}")
async def stage_file(state: StateDependency, upload_id: str, role: FileRole, name: str, request: Request) -> None:
    content_length = int(request.headers.get("content-length", 0))
    await state.files.uploads.stage_file(upload_id, role, name, content_length, request.stream())


@state_router.post("/uploads/{upload_id}/commit")
async def commit_upload(
    state: StateDependency, upload_id: str, file_count: Annotated[int, Body(embed=True)]
) -> Response:
    state.commit_upload(upload_id, file_count)
    return await get_state(state)


@state_router.delete("/uploads/{upload_id}")
async def discard_upload(state: StateDependency, upload_id: str) -> None:
    state.files.uploads.discard_upload(upload_id)


@state_router.post("/remove")
async def remove_file(state: StateDependency, path: Annotated[str, Body(embed=True)]) -> Response:
    state.remove_file(Path(path))
    return await get_state(state)


@state_router.post("/options")
async def update_options(state: StateDependency, options: OptionsForm) -> Response:
    state.update_options(options)
    return await get_state(state)


@state_router.post("/demos/{name}")
async def open_demo(state: StateDependency, name: str) -> Response:
    state.open_demo(name)
    return await get_state(state)


@state_router.post("/start")
async def start_run(state: StateDependency) -> Response:
    state.start_run()
    return await get_state(state)


@state_router.post("/restore")
async def restore_result(state: StateDependency) -> Response:
    state.restore_result()
    return await get_state(state)


@state_router.post("/cancel")
async def cancel_run(state: StateDependency) -> Response:
    state.cancel_run()
    return await get_state(state)


@state_router.post("/reset")
async def reset_state(state: StateDependency) -> Response:
    state.reset()
    return await get_state(state)


@state_router.post("/results/{run_id}/edits")
async def apply_edit(state: StateDependency, result: ResultDependency, edit_request: EditRequest) -> Response:
    result.apply_edit(edit_request)
    return await get_state(state)


def _make_json_response(content: object, status: int = 200) -> Response:
    """Serialize `content` as ASCII, because a file name need not be valid Unicode."""
    return Response(json.dumps(content, default=float), status, media_type="application/json")


async def _handle_exception(_request: Request, error: Exception) -> Response:
    if isinstance(error, RoutingError):
        return _make_json_response({"error": error.detail}, error.status_code)
    if isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        control = format_control(str(first_error["loc"][:2][-1]), ...)
        return _make_json_response({"error": f"{control} cannot be used: {first_error['msg'].lower()}"}, 400)
    return _make_json_response(
        {"error": format_page_error(error)}, 413 if isinstance(error, UploadTooLargeError) else 400
    )


def build_viewer_app(temp_directory: Path, launch_options: LaunchOptions) -> FastAPI:
    """Create the viewer's ASGI application. It has no authentication, so wrap it in `TokenAuthMiddleware`.

    Args:
        temp_directory: An empty directory for uploads and downloads.
        launch_options: The initial files and options.

    Returns:
        The application.
    """
    state = ViewerState(temp_directory, launch_options)

    @asynccontextmanager
    async def run_lifespan(_app: FastAPI) -> AsyncIterator[None]:
        state.start_run()
        try:
            yield
        finally:
            state.close()

    # Without an OpenAPI schema there are no documentation pages, which would load scripts from other hosts.
    # Telemetry is disabled, or OpenTelemetry environment variables could export requests, with their file names.
    app = FastAPI(
        openapi_url=None,
        lifespan=run_lifespan,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.state.viewer_state = state
    app.add_middleware(SameOriginMiddleware)
    for error_type in (RoutingError, RequestValidationError, ClientDisconnect, *EXPECTED_ERRORS):
        app.add_exception_handler(error_type, _handle_exception)
    app.include_router(state_router)
    app.include_router(result_router)
    for suffix, media_type in _MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def serve_viewer(launch_options: LaunchOptions, port: int, *, browser: bool) -> None:
    """Print the viewer's URL, and serve it until the process is interrupted.

    Args:
        launch_options: The initial files and options.
        port: The TCP port on 127.0.0.1, or 0 for any free port.
        browser: Whether to open the URL in the default browser.
    """
    launch_options = replace(launch_options, paths=expand_wildcards(launch_options.paths))
    for path in filter(
        None, (*launch_options.paths, launch_options.gallery, *list_option_paths(launch_options.options))
    ):
        if not path.exists():
            raise InputError(f"{path} does not exist")
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise InputError(f"port {port} is in use or not allowed; choose another with --port") from error
    # Accepted connections inherit TCP_NODELAY. Without it, each small response waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port = listener.getsockname()[1]
    url_prefix = f"http://127.0.0.1:{port}/?token="
    # Uvicorn re-raises SIGTERM after shutdown. As KeyboardInterrupt, it lets the temporary directory be deleted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        listener,
        tempfile.TemporaryDirectory(prefix="seethru-") as temp_directory,
    ):
        app = TokenAuthMiddleware(build_viewer_app(Path(temp_directory), launch_options))
        print_result(
            f"seethru is at {url_prefix}{app.token}",
            "Press Ctrl-C to stop. Results that you have not saved are then gone.",
        )
        sys.stdout.flush()
        if browser:
            threading.Thread(target=webbrowser.open, args=[url_prefix + app.launch_token], daemon=True).start()
        uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", proxy_headers=False)).run([listener])
