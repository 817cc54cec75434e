"""The page in Chromium, served by the `seethru view` command."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from helpers.viewer_page import (
    assert_download_matches_canvas,
    compute_difference,
    download_file,
    drop_files,
    get_image_rect,
    read_canvas,
    render_file,
    send_mouse_drag,
    to_window_point,
    wait_for_result,
    wait_until_drawn,
)
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from scipy.ndimage import distance_transform_edt

from seethru._cli.viewer.messages import format_control, format_page_error
from seethru._core.errors import InputError

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
NO_NETWORK_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
TIMEOUT_MS = 180_000  # the first run compiles kernels, possibly on a loaded machine
LAPTOP_VIEWPORT, PHONE_VIEWPORT = {"width": 1366, "height": 768}, {"width": 390, "height": 800}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH, so the viewer's page is not tested"),
]
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def viewer(tmp_path_factory, glass_photos):
    temp_directory = tmp_path_factory.mktemp("viewer")
    command = [sys.executable, "-m", "seethru", "view", "--no-browser", *glass_photos]
    environment = os.environ | {"TMPDIR": str(temp_directory)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=CHROMIUM, args=NO_NETWORK_FLAGS)
                context = browser.new_context(
                    viewport=LAPTOP_VIEWPORT, permissions=["clipboard-read", "clipboard-write"]
                )
                context.set_default_timeout(TIMEOUT_MS)
                page = context.new_page()
                page.goto(url)
                wait_for_result(page)
                yield SimpleNamespace(page=page, url=url, process=psutil.Process(server.pid))
        finally:
            server.terminate()
    assert not list(temp_directory.glob("seethru-*"))


@pytest.fixture
def page(viewer):
    """The page without files, in a laptop-sized viewport."""
    page = viewer.page
    page_errors = []
    request_urls = []
    listeners = {
        "pageerror": lambda error: page_errors.append(error),
        "request": lambda request: request_urls.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.set_viewport_size(LAPTOP_VIEWPORT)
    page.request.post(viewer.url.split("?")[0] + "api/reset")
    page.goto(viewer.url)
    expect(page.locator("#welcome")).to_be_visible()
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not page_errors
    assert all(re.match(r"(blob:)?http://127\.0\.0\.1:", url) for url in request_urls)


@pytest.fixture
def glass_page(page, glass_photos):
    page.set_input_files("#pick-files", glass_photos)
    return wait_for_result(page)


def find_worker_process(viewer):
    return next(child for child in viewer.process.children() if "spawn_main" in " ".join(child.cmdline()))


def test_url_without_token_is_rejected(viewer):
    anonymous_request = viewer.page.context.browser.new_context().request
    assert anonymous_request.get(viewer.url.split("?")[0]).status == 403
    assert "token" not in viewer.page.url


def test_files_can_be_added_and_removed_on_phone_viewport(page, glass_photos):
    page.set_viewport_size(PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    drop_files(page, {"shot 0.png": glass_photos[0].read_bytes()})
    expect(page.locator("#error")).to_be_visible()
    flag_like_name = "<img src=x> --scene 2 --grid.png"
    drop_files(page, {"shot 1.png": glass_photos[1].read_bytes(), flag_like_name: b"not a picture"})
    expect(page.locator("#error")).to_contain_text(flag_like_name)
    assert page.locator("img, #error-text *").count() == 1  # the logo
    expect(page.locator("#error button:visible")).to_have_text([f"Remove {flag_like_name}"])
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    page.dblclick("#error-files button")
    expect(page.locator("#trust")).to_be_visible()
    expect(page.locator("#files span")).to_have_text(["shot 0.png", "shot 1.png"])
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]


def test_run_survives_reload_is_shared_by_tabs_and_can_be_cancelled(glass_page, viewer):
    worker = find_worker_process(viewer)
    worker.suspend()  # keeps the next run in progress, however slow the test is
    glass_page.select_option("[name=capture]", "fixed")
    expect(glass_page.locator("#running")).to_be_visible()
    glass_page.reload()
    expect(glass_page.locator("#running")).to_be_visible()
    expect(glass_page.locator("#result, #downloads").locator("visible=true")).to_have_count(0)
    expect(glass_page.locator("[name=capture]")).to_have_value("fixed")
    worker.resume()
    wait_for_result(glass_page).fill("#strength", "0.5")

    other = glass_page.context.new_page()
    other.goto(viewer.url)
    expect(other.locator("#strength-value")).to_have_text("50%")
    other.close()

    worker.suspend()
    glass_page.select_option("[name=capture]", "auto")
    glass_page.dblclick("#cancel")
    expect(glass_page.locator("#idle")).to_be_visible()
    assert not worker.is_running()
    glass_page.dblclick("#start")
    expect(wait_for_result(glass_page).locator("#strength-value")).to_have_text("50%")


def test_killed_worker_is_reported_and_can_be_retried(glass_page, viewer):
    worker = find_worker_process(viewer)
    worker.suspend()
    glass_page.select_option("[name=capture]", "fixed")
    expect(glass_page.locator("#running")).to_be_visible()
    worker.kill()
    expect(glass_page.locator("#error")).to_contain_text("worker process was killed")
    glass_page.click("#retry")
    expect(glass_page.locator("#downloads")).to_be_visible()


def test_failed_run_offers_no_download_and_keeps_the_edits(glass_page):
    glass_page.fill("#strength", "0.5")
    glass_page.select_option("[name=obstruction]", "occluder")
    expect(glass_page.locator("#error")).to_contain_text("three or more photos")
    expect(glass_page.locator("#result, #downloads").locator("visible=true")).to_have_count(0)
    with glass_page.expect_event("dialog") as dialog:
        glass_page.evaluate("setTimeout(() => document.getElementById('reset').click())")
    dialog.value.dismiss()
    glass_page.click("#error [data-restore]")
    expect(glass_page.locator("#strength-value")).to_have_text("50%")
    expect(glass_page.locator("[name=obstruction]")).to_have_value("auto")


def test_new_capture_inherits_no_setting_and_keeps_keyboard_focus(glass_page, glass_photos):
    glass_page.select_option("[name=obstruction]", "reflection")
    wait_for_result(glass_page).fill("#strength", "0.5")
    glass_page.fill("#wipe", "0.1")
    glass_page.check("#show-removed")
    glass_page.click("#zoom-in")
    glass_page.click("[data-tool=brush]")
    glass_page.focus("#files button >> nth=0")
    glass_page.keyboard.press("Enter")
    expect(glass_page.get_by_label("Remove shot 1.png")).to_be_focused()
    glass_page.keyboard.press("Enter")
    expect(glass_page.locator("#welcome [data-pick=files]")).to_be_focused()

    glass_page.set_input_files("#pick-files", glass_photos)
    expect(wait_for_result(glass_page).locator("button[data-tool=compare]")).to_be_focused()
    for selector, expected_value in {"[name=obstruction]": "auto", "#strength": "1", "#wipe": "0.5"}.items():
        expect(glass_page.locator(selector)).to_have_value(expected_value)
    expect(glass_page.locator("#show-removed")).not_to_be_checked()
    expect(glass_page.locator("#zoom-fit")).to_have_text("Close up")


@pytest.mark.parametrize("interruption", ["cancel", "reload", "connection"])
def test_interrupted_upload_adds_no_file_and_says_so(page, glass_photos, interruption):
    second_file = re.compile(r"uploads/.*shot\+1")
    page.route(second_file, lambda route: route.abort() if interruption == "connection" else None)
    with page.expect_request(second_file):
        page.set_input_files("#pick-files", glass_photos)
    if interruption == "cancel":
        page.click("#cancel")
    elif interruption == "reload":
        page.evaluate("window.onbeforeunload = null")
        page.reload()
    expect(page.locator("#notice")).to_contain_text("no file was added")
    expect(page.locator("#welcome")).to_be_visible()
    page.unroute_all(behavior="ignoreErrors")


def test_canvas_matches_download_after_every_edit(glass_page, glass_photos):
    first = download_file(glass_page)
    assert (
        compute_difference(read_canvas(glass_page), glass_photos[0], slice(18))
        < 1.5
        > compute_difference(read_canvas(glass_page), first, slice(22, 40))
    )
    assert compute_difference(first, glass_photos[0]) > 10
    glass_page.fill("#wipe", "0")

    downloads = [first]

    def assert_canvas_matches_download():
        downloads.append(assert_download_matches_canvas(glass_page))
        assert compute_difference(*downloads[-2:]) > 1.5

    glass_page.dblclick("#swap")
    expect(glass_page.locator("#verdict")).to_contain_text("swapped")
    assert_canvas_matches_download()
    glass_page.fill("#strength", "0.6")
    assert_canvas_matches_download()
    glass_page.click("[data-tool=brush]")
    send_mouse_drag(glass_page, to_window_point(glass_page, 0.1, 0.3), to_window_point(glass_page, 0.9, 0.5))
    assert_canvas_matches_download()
    glass_page.click("[data-tool=flatten]")
    expect(glass_page.locator("#flatten-hint")).to_contain_text("frame was found")
    corner = glass_page.locator(".corner").first.bounding_box()
    send_mouse_drag(glass_page, (corner["x"] + 17, corner["y"] + 17), to_window_point(glass_page, 0.2, 0.15))
    assert compute_difference(assert_download_matches_canvas(glass_page), downloads[-1]) == 0
    glass_page.click("#flatten")
    assert_canvas_matches_download()
    glass_page.check("#show-removed")
    assert compute_difference(assert_download_matches_canvas(glass_page), downloads[-1]) > 10

    glass_page.reload()
    wait_for_result(glass_page).fill("#wipe", "0")
    assert compute_difference(read_canvas(glass_page), downloads[-1]) < 1.5
    for previous_download in downloads[-2::-1]:
        glass_page.keyboard.press("Control+z")
        assert compute_difference(read_canvas(glass_page), previous_download) < 1.5
    for _ in range(3):
        glass_page.click("#redo")
    glass_page.click("#downloads summary")
    glass_page.click("#copy")
    expect(glass_page.locator("#copy")).to_have_text("Copied")
    copied = glass_page.evaluate("navigator.clipboard.readText()")
    assert copied.startswith("seethru clear 'shot 0.png' 'shot 1.png' --scene 2 --strength 0.6 --only seethru-mask-")
    assert "seethru-clear/removed.png" in zipfile.ZipFile(download_file(glass_page, "#save-all")).namelist()


def test_linear_photo_downloads_match_canvas_without_stretch(page, linear_photos):
    page.set_input_files("#pick-files", linear_photos)
    wait_for_result(page).fill("#wipe", "0")
    expect(page.locator("#stretch")).not_to_be_checked()
    page.fill("#strength", "0.4")
    assert_download_matches_canvas(page)
    page.check("#show-removed")
    assert_download_matches_canvas(page)


def test_dim_light_field_downloads_match_canvas(page, dim_views):
    page.set_input_files("#pick-directory", dim_views)
    wait_for_result(page).fill("#wipe", "0")
    for tool in ("compare", "focus", "views"):
        page.click(f"button[data-tool={tool}]")
        path = assert_download_matches_canvas(page)
        assert np.ptp(render_file(path)) > 200
        assert Image.open(path).mode == "I;16"

    page.click("#view-map", position={"x": 5, "y": 5})
    page.uncheck("#stretch")
    top_left_view = Image.open(dim_views / "4_4.png")
    np.testing.assert_array_equal(Image.open(assert_download_matches_canvas(page)), top_left_view)


def test_wheel_and_pinch_zoom_without_blocking_wipe(glass_page):
    fitted_rect, point = get_image_rect(glass_page), to_window_point(glass_page, 0.4, 0.3)
    glass_page.mouse.move(*point)
    glass_page.mouse.wheel(0, -300)
    expect(glass_page.locator("#zoom-fit")).to_have_text("Fit")
    np.testing.assert_allclose(get_image_rect(glass_page)["width"], 2 * fitted_rect["width"])
    np.testing.assert_allclose(to_window_point(glass_page, 0.4, 0.3), point, atol=2)
    send_mouse_drag(glass_page, point, np.add(point, (-40, 20)))
    np.testing.assert_allclose(to_window_point(glass_page, 0.4, 0.3), np.add(point, (-40, 20)), atol=2)

    stage = glass_page.locator("#stage").bounding_box()
    send_mouse_drag(
        glass_page, (stage["x"] + stage["width"] / 2, point[1]), (stage["x"] + stage["width"] / 4, point[1])
    )
    expect(glass_page.locator("#wipe")).to_have_value("0.25")

    touch = glass_page.context.new_cdp_session(glass_page)
    for event_type, finger_offset in (("touchStart", 40), ("touchMove", 80), ("touchEnd", 0)):
        fingers = [
            {"x": point[0] + side * finger_offset, "y": point[1], "id": side + 1} for side in (-1, 1) if finger_offset
        ]
        touch.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": fingers})
    wait_until_drawn(glass_page)
    np.testing.assert_allclose(get_image_rect(glass_page)["width"], 4 * fitted_rect["width"], rtol=0.02)
    expect(glass_page.locator("#wipe")).to_have_value("0.25")


def test_tools_work_by_keyboard(glass_page):
    glass_page.press("[data-tool=brush]", "Enter")
    for key in ("+", "ArrowLeft", "Enter"):
        glass_page.press("#stage", key)
    expect(glass_page.locator("#zoom-fit")).to_have_text("Fit")
    glass_page.press("#strength", "ArrowLeft")
    glass_page.press("[data-tool=flatten]", "Enter")
    glass_page.locator(".corner").first.press("ArrowRight")
    glass_page.press("#flatten", "Enter")
    expect(glass_page.locator("#command")).to_contain_text(re.compile("--strength 0.99 --only .* --flatten-corners"))


def test_verdict_links_to_controls_and_poor_result_shows_advice(glass_page):
    def serve_poor_result(route):
        state = route.fetch().json()
        state["options"] |= {"capture": "flash", "obstruction": "occluder"}
        verdict = f"Swap them ({format_control('scene', 2)}). Or say so (--capture moving)."
        state["result"] |= {"trust": "poor", "verdict": verdict}
        route.fulfill(json=state)

    glass_page.route("**/api/state", serve_poor_result)
    expect(glass_page.locator("#verdict button")).to_have_text(
        ["Swap scene and reflection", "choose “Moving sideways”"]
    )
    expect(glass_page.locator("#advice")).to_contain_text("turn the filter")
    expect(glass_page.locator("#overridden")).to_contain_text("You chose “With and without flash”")
    expect(glass_page.locator("#overridden")).to_contain_text("“Something solid”, but what was found is “A reflection”")
    with glass_page.expect_response("**/edits") as response:
        glass_page.click("#verdict button")
    glass_page.unroute_all(behavior="wait")
    assert response.value.json()["result"]["swapped"]


def test_demo_scene_opens_with_one_click_and_is_replaced_by_photos(page, glass_photos):
    page.dblclick("[data-demo=glass]")
    expect(wait_for_result(page).locator("#files span")).to_have_text(["glass/", "photo-1.png", "photo-2.png"])
    page.set_input_files("#pick-files", glass_photos)
    expect(page.locator("#files span")).to_have_text(["shot 0.png", "shot 1.png"])
    wait_for_result(page)


def test_light_field_supports_views_focus_and_cut_tools(page, fence, fence_views):
    page.set_input_files("#pick-directory", fence_views)
    without_overlay = read_canvas(wait_for_result(page))
    page.check("#show-occluded")
    assert 1 < compute_difference(read_canvas(page), without_overlay, slice(22, 40)) < 40

    page.click("[data-tool=views]")
    page.click("#view-map", position={"x": 30, "y": 5})
    expect(page.locator("#view-value")).to_have_text("Row 1 of 5, column 2 of 5")
    assert compute_difference(read_canvas(page), fence_views / "0_1.png") < 2

    def select_focus(row, column):
        wait_until_drawn(page)
        with page.expect_response("**/edits") as response:
            page.mouse.click(*to_window_point(page, (column + 0.5) / 160, (row + 0.5) / 128))
        return response.value.json()["result"]["light_field"]["focus_disparity"]

    center_mask = np.pad(np.ones((68, 100)), 30)
    on_fence, in_gap = (
        np.unravel_index((distance_transform_edt(region) * center_mask).argmax(), region.shape)
        for region in (fence.occluder > 0.5, fence.occluder < 0.5)
    )
    midpoint_disparity = (fence.disparity[on_fence] + fence.disparity[in_gap]) / 2
    page.click("[data-tool=focus]")
    assert select_focus(*on_fence) < midpoint_disparity  # the fence is defocused, so the click selects the scene
    page.fill("#aperture", "0.1")
    for pixel in (on_fence, in_gap):
        assert select_focus(*pixel) == pytest.approx(fence.disparity[pixel], abs=0.2)
    page.fill("#aperture", "1")
    assert_download_matches_canvas(page)

    page.click("[data-tool=cut]")
    cut = float(page.locator("#cut-value").text_content().split()[0])
    assert fence.disparity[fence.occluder == 0].max() < cut < fence.disparity[on_fence]
    page.click("#apply-cut")
    expect(page.locator("#command")).to_contain_text("seethru clear views --cut-disparity")
    assert compute_difference(download_file(wait_for_result(page)), Image.fromarray(np.uint8(255 * fence.scene))) < 2


def test_lens_array_prompts_for_geometry_and_shows_matches(page, lens_array_files):
    page.set_input_files("#pick-files", lens_array_files)
    page.click("#error >> text=A light field")
    expect(page.locator("#error")).to_contain_text("“One picture holds”")
    expect(page.locator("#error")).not_to_contain_text(re.compile("--|="))
    page.select_option("#prompt-controls [name=layout]", "elemental")
    page.fill("#prompt-controls [name=grid]", "30 x 30")
    page.keyboard.press("Enter")
    page.fill("#prompt-controls [name=pitch_mm]", "1.08")
    page.fill("#prompt-controls [name=gap_mm]", "3")
    page.keyboard.press("Enter")
    expect(page.locator("#ranking span")).to_have_text(["<b>cat</b>", "astronaut"])
    page.click("[data-tool=focus]")
    page.click("#focus-foreground")
    expect(page.locator("#focus-value")).to_have_text(re.compile(r"1[78]\.\d mm"))
    page.click("#focus-scene")
    wait_until_drawn(page)
    with page.expect_response("**/edits"):
        page.mouse.click(*to_window_point(page, 0.35, 0.4))  # an eye, behind the tree
    wait_until_drawn(page)
    expect(page.locator("#focus-value")).to_have_text(re.compile(r"4[45]\.\d mm"))


def test_suggested_pitch_and_gap_are_requested_together_and_applied(page):
    def serve_failed_run(route):
        state = route.fetch().json()
        state["options"]["capture"] = "fixed"
        error = InputError("this is a lens array", pitch_mm=..., gap_mm=...)
        route.fulfill(json=state | {"phase": "failed", "error": format_page_error(error)})

    page.route("**/api/state", serve_failed_run)
    page.fill("#prompt-controls [name=pitch_mm]", "1")
    page.fill("#prompt-controls [name=gap_mm]", "3.3")
    with page.expect_response("**/options") as response:
        page.keyboard.press("Enter")
    page.unroute_all(behavior="wait")
    options = response.value.json()["options"]
    assert (options["capture"], options["pitch_mm"], options["gap_mm"]) == ("light-field", 1, 3.3)


def test_posed_views_prompt_for_focal_length(page, posed_views):
    page.set_input_files("#pick-files", sorted(posed_views.iterdir()))
    page.fill("#prompt-controls [name=intrinsics]", "100")
    page.click("#prompt-form >> text=Go on")
    page.click("[data-tool=focus]")
    expect(page.locator("#prompt-form")).to_be_hidden()
    expect(page.locator("#focus-value")).to_have_text(re.compile(r"2[45]\.\d\d m"))
