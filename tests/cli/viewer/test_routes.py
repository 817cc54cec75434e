"""The server's state and request guards, and that each displayed command reproduces the download."""

import io
import mimetypes
import shlex
import shutil
import time
import zipfile

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from seethru._cli.main import run_command_line
from seethru._cli.options import LightFieldOptions
from seethru._cli.viewer import uploads
from seethru._cli.viewer.messages import format_page_error
from seethru._cli.viewer.security import TokenAuthMiddleware
from seethru._cli.viewer.server import build_viewer_app
from seethru._cli.viewer.state import LaunchOptions
from seethru._core.errors import InputError

BASE_URL = "http://127.0.0.1:8123"


@pytest.fixture(scope="module")
def temp_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("viewer")


@pytest.fixture(scope="module")
def shared_client(temp_directory):
    with TestClient(build_viewer_app(temp_directory, LaunchOptions()), base_url=BASE_URL) as client:
        yield client


@pytest.fixture
def client(shared_client):
    shared_client.post("/api/reset")
    return shared_client


def stage_file(client, name, content):
    return client.put("/api/uploads/1/capture", params={"name": name}, content=content)


def upload_files(client, contents):
    """Upload `contents` by file name, and return the response to the commit."""
    for name, content in contents.items():
        assert stage_file(client, name, content).status_code == 200
    return client.post("/api/uploads/1/commit", json={"file_count": len(contents)})


def list_stored_names(temp_directory):
    return [path.name for path in temp_directory.rglob("*") if path.is_file()]


def wait_for_run(client, **options):
    assert client.post("/api/options", json=options).status_code == 200
    while (state := client.get("/api/state").json())["phase"] == "running":
        time.sleep(0.02)
    return state


def upload_directory(client, directory, **options):
    client.post("/api/options", json=options)
    upload_files(client, {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.*")})
    return wait_for_run(client)


def get_result_resource(client, state, route, **image_request):
    """Request `route` for the cleared image with the edits of `state`, or for the image in `image_request`."""
    parameters = {"kind": "clear", "edit_id": state["result"] and state["result"]["edit_id"]} | image_request
    return client.get(f"/api/results/{state['run_id']}/{route}", params=parameters)


def get_command(client, state, **image_request):
    return get_result_resource(client, state, "description", **image_request).json()["command"]


def send_edit(client, state, **edit_request):
    return client.post(f"/api/results/{state['run_id']}/edits", json=edit_request).json()


def run_command(command):
    assert run_command_line(shlex.split(command)[1:]) == 0


def test_requests_without_token_are_rejected(tmp_path):
    app = TokenAuthMiddleware(build_viewer_app(tmp_path, LaunchOptions()))
    authorized_client, anonymous_client = (TestClient(app, base_url=BASE_URL) for _ in range(2))
    for path in ("/", "/app.js", "/api/state", "/?token=", "/?token=wr%C3%B6ng"):
        assert anonymous_client.get(path).status_code == 403
    assert stage_file(anonymous_client, "a.png", b"x").status_code == 403
    assert anonymous_client.get("/", headers={"cookie": "seethru-8123=guess"}).status_code == 403

    page = authorized_client.get(f"/?token={app.token}")
    assert page.url == f"{BASE_URL}/"
    assert "httponly" in page.history[0].headers["set-cookie"].lower()
    assert authorized_client.get("/api/state").json()["files"] == []


def test_launch_token_is_valid_only_once(tmp_path):
    app = TokenAuthMiddleware(build_viewer_app(tmp_path, LaunchOptions()))
    launch_url = f"/?token={app.launch_token}"
    assert [TestClient(app, base_url=BASE_URL).get(launch_url).status_code for _ in range(2)] == [200, 403]


def test_scripts_have_javascript_media_type_despite_system_mapping(tmp_path):
    mimetypes.add_type("text/plain", ".js")  # as the Windows registry often does
    client = TestClient(build_viewer_app(tmp_path, LaunchOptions()), base_url=BASE_URL)
    assert "javascript" in client.get("/app.js").headers["content-type"]


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "other.example:8123"},
        {"host": "localhost.other.example:8123"},
        {"host": "localhost:9000", "origin": "http://localhost:8123"},
        {"origin": "http://other.example"},
        {"origin": "http://127.0.0.1:9"},
        {"origin": "null"},
    ],
)
def test_foreign_hosts_and_origins_are_rejected(client, headers):
    assert client.get("/", headers=headers).status_code == 403
    assert client.post("/api/reset", headers=headers).status_code == 403


def test_forwarded_port_is_accepted_with_a_separate_cookie(tmp_path):
    app = TokenAuthMiddleware(build_viewer_app(tmp_path, LaunchOptions()))
    client = TestClient(app, base_url="http://localhost:9000")
    assert client.get("/api/state").status_code == 403
    assert client.get(f"/?token={app.token}").url == "http://localhost:9000/"
    assert list(client.cookies) == ["seethru-9000"]
    assert client.post("/api/reset", headers={"origin": "http://localhost:9000"}).status_code == 200
    assert client.get(f"/?token={app.token}", headers={"host": "other.example:9000"}).status_code == 403


def test_content_security_policy_allows_only_same_origin(client):
    page = client.get("/", headers={"origin": BASE_URL})
    assert "<title>seethru</title>" in page.text
    assert page.headers["content-security-policy"].startswith("default-src 'self'")


@pytest.mark.parametrize("path", ["/%2e%2e/routes.py", "/docs", "/openapi.json"])
def test_paths_outside_static_directory_return_404(client, path):
    assert client.get(path).status_code == 404


@pytest.mark.parametrize(
    "name", ["../out.png", "a/../../out.png", "", ".", "a\0.png", "{temp_directory}/uploads/files/a.png"]
)
def test_upload_name_cannot_escape_upload_directory(client, temp_directory, name):
    assert stage_file(client, name.format(temp_directory=temp_directory), b"x").status_code == 400
    assert not [path for path in temp_directory.rglob("*") if path.is_file()]


def test_upload_quota_applies_with_and_without_content_length(client, temp_directory, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UPLOAD_BYTES", 100)
    assert stage_file(client, "a.png", b"x" * 60).status_code == 200
    assert stage_file(client, "b.png", b"x" * 60).status_code == 413
    client.post("/api/uploads/1/commit", json={"file_count": 1})
    assert stage_file(client, "c.png", iter([b"x" * 30] * 2)).status_code == 413
    assert list_stored_names(temp_directory) == ["a.png"]
    assert client.post("/api/options", content=b" " * 2_000_000).status_code == 413


def test_duplicate_upload_is_listed_once_and_never_overwritten(client, temp_directory):
    status_codes = [upload_files(client, {"a.png": content}).status_code for content in (b"one", b"one", b"two")]
    assert status_codes == [200, 200, 400]
    assert [file["name"] for file in client.get("/api/state").json()["files"]] == ["a.png"]
    assert next(temp_directory.rglob("a.png")).read_bytes() == b"one"


def test_incomplete_upload_adds_no_file(client, temp_directory):
    stage_file(client, "a.png", b"x")
    assert "only 1 of 2 files" in client.post("/api/uploads/1/commit", json={"file_count": 2}).json()["error"]
    assert client.get("/api/state").json()["files"] == list_stored_names(temp_directory) == []


def test_removing_local_file_from_list_does_not_delete_it(tmp_path):
    image_paths = [tmp_path / "photos" / name for name in ("a.png", "b.png", "c.png")]
    image_paths[0].parent.mkdir()
    for image_path in image_paths:
        image_path.touch()
    launch_options = LaunchOptions([image_paths[0].parent], options=LightFieldOptions(grid=(1, 3)))
    with TestClient(build_viewer_app(tmp_path, launch_options), base_url=BASE_URL) as client:
        state = client.post("/api/remove", json={"path": str(image_paths[1])}).json()
        assert [file["name"] for file in state["files"]] == ["a.png", "c.png"]
        assert state["options"]["grid"] == [1, 3]
        assert client.post("/api/remove", json={"path": ".."}).status_code == 400
        client.post("/api/reset")
    assert all(image_path.exists() for image_path in image_paths)


def test_directory_expands_to_images_unless_it_has_rig_file(client, temp_directory):
    names = ("trip/a.png", "trip/a.xmp", "trip/b.png", "rig/0.png", "rig/1.png", "rig/rig.json")
    upload_files(client, dict.fromkeys(names, b"{}"))
    child_counts = {file["name"]: len(file["children"]) for file in client.get("/api/state").json()["files"]}
    assert child_counts == {"rig/": 0, "trip/": 2}
    for path in ("rig", "trip/a.png", "trip/b.png"):
        assert client.post("/api/remove", json={"path": path}).status_code == 200
    assert not [path for path in temp_directory.rglob("*") if path.is_file()]


def test_replaced_result_returns_410(client, glass_photos):
    state = upload_directory(client, glass_photos[0].parent)
    assert (
        client.post("/api/start").json()["run_id"] == wait_for_run(client, capture="auto")["run_id"] == state["run_id"]
    )
    failed_state = wait_for_run(client, obstruction="occluder")
    assert (failed_state["phase"], failed_state["result"]) == ("failed", None)
    for run_state in (state, failed_state):
        assert get_result_resource(client, run_state, "downloads/image").status_code == 410
    assert client.post("/api/restore").json() == state


def test_before_layer_and_edits_follow_reference_frame(client, glass_photos):
    send_edit(client, upload_directory(client, glass_photos[0].parent, reference="0"), strength=0.4, swapped=True)
    for index, strength in ((1, 1), (0, 0.4)):
        state = wait_for_run(client, reference=str(index))
        before = Image.open(io.BytesIO(get_result_resource(client, state, "layers/before").content))
        np.testing.assert_array_equal(before, Image.open(glass_photos[index]))
        assert (state["result"]["strength"], state["result"]["swapped"]) == (strength, index == 0)


def test_degenerate_corners_are_rejected_without_state_change(client, glass_photos):
    state = upload_directory(client, glass_photos[0].parent)
    assert "rectangle" in send_edit(client, state, corners=[[0, 0], [1, 0], [0.3, 0.3], [0, 1]])["error"]
    assert client.get("/api/state").json() == state


def test_command_reproduces_edited_image(client, glass_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, image_path in zip(["-it's $(one).png", "two 窓.png"], glass_photos, strict=True):
        shutil.copy(image_path, tmp_path / name)
    state = upload_directory(client, tmp_path, capture="fixed", reference="1")
    stroke = {"removes": False, "radius": 0.1, "points": [[0.2, 0.2], [0.7, 0.6]]}
    corners = [[0, 0.1], [0.9, 0], [0.8, 0.9], [0.1, 0.8]]
    state = send_edit(client, state, swapped=True, strength=0.7, stroke=stroke, corners=corners)
    result = state["result"]
    (tmp_path / result["mask_name"]).write_bytes(get_result_resource(client, state, "downloads/mask").content)
    run_command(get_command(client, state))

    removed = get_result_resource(client, state, "downloads/image", kind="removed").content
    assert removed == (tmp_path / "seethru-clear/removed.png").read_bytes()
    expected = (tmp_path / "seethru-clear/clear.png").read_bytes()
    assert get_result_resource(client, state, "downloads/image").content == expected
    with zipfile.ZipFile(io.BytesIO(get_result_resource(client, state, "downloads/archive").content)) as archive:
        assert archive.read("seethru-clear/clear.png") == expected
        assert {result["mask_name"], "seethru-clear/seen.png", "seethru-clear/report.json"} <= set(archive.namelist())


def test_commands_reproduce_cut_and_focus_of_dim_light_field(client, dim_views, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(dim_views, tmp_path / "views")
    state = send_edit(client, upload_directory(client, tmp_path, cut_disparity=-3.5), strength=0.8)
    image_requests = {
        "seethru-clear/clear.png": {"kind": "clear"},
        "seethru-focused.png": {"kind": "focused", "disparity": 0.75, "aperture": 0.5},
    }
    for output_name, image_request in image_requests.items():
        run_command(get_command(client, state, **image_request))
        download = get_result_resource(client, state, "downloads/image", **image_request)
        assert download.content == (tmp_path / output_name).read_bytes()
        assert np.asarray(Image.open(output_name)).max() > 0.8 * 65535


@pytest.mark.slow
def test_gallery_restores_recognized_object(client, lens_array_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(lens_array_files[0].parent, tmp_path / "files"))
    lens_array_options = {"layout": "elemental", "grid": [30, 30], "pitch_mm": 1.08, "gap_mm": 3}
    state = upload_directory(client, lens_array_files[0].parent, **lens_array_options)
    assert state["result"]["match"]["name"] == "<b>cat</b>"
    for command in get_command(client, state).splitlines():
        run_command(command)
    restored = get_result_resource(client, state, "downloads/image").content
    assert restored == (tmp_path / "files/seethru-clear/clear.png").read_bytes()
    rejected_state = wait_for_run(client, cut_disparity=-1)
    assert "was not applied" in rejected_state["error"]
    assert rejected_state | {"error": ""} == state
    client.post("/api/remove", json={"path": "known.gallery"})
    assert get_result_resource(client, wait_for_run(client), "downloads/image").content != restored


def test_suggested_options_are_formatted_as_control_references():
    error = InputError("the layout is ambiguous", layout="tiles", geometry=..., z_mm=...)
    assert format_page_error(error) == "the layout is ambiguous (\0layout=tiles\0, \0rig\0, \0z_mm\0)"
