"""Driving the viewer's page with Playwright, and comparing its canvas with images."""

import base64
import io
import re

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from seethru._core.arrays import quantize_image
from seethru._io.color import convert_to_srgb
from seethru._io.image_stack import load_images


def wait_until_drawn(page):
    """Wait until the page has received all pending responses and drawn the result."""
    page.evaluate("import('./state.js').then((state) => state.waitForRequests())")
    expect(page.locator("#stage")).to_have_attribute("aria-busy", "false")
    page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")


def wait_for_result(page):
    expect(page.locator("body")).to_have_attribute("data-phase", re.compile("done|failed"))
    assert page.locator("#error-text").text_content() == ""
    wait_until_drawn(page)
    return page


def get_image_rect(page):
    return page.evaluate("import('./viewport.js').then((viewport) => viewport.getImageRect())")


def to_window_point(page, x, y):
    """Convert fractions of the image size to window coordinates."""
    stage, rect = page.locator("#stage").bounding_box(), get_image_rect(page)
    return stage["x"] + rect["left"] + x * rect["width"], stage["y"] + rect["top"] + y * rect["height"]


def read_canvas(page):
    """Return the part of the canvas that displays the image."""
    wait_until_drawn(page)
    left, top, width, height = get_image_rect(page).values()
    png = base64.b64decode(page.evaluate("document.getElementById('image-canvas').toDataURL()").split(",")[1])
    return Image.open(io.BytesIO(png)).crop((left, top, left + width, top + height))


def download_file(page, button="#save"):
    with page.expect_download() as download:
        page.click(button)
    return download.value.path()


def render_file(path):
    """Return an image file as a color-managed image viewer displays it."""
    stack = load_images([path])
    return Image.fromarray(quantize_image(convert_to_srgb(stack.pixels[0], stack.encoding), np.uint8).squeeze())


def assert_download_matches_canvas(page):
    """Save the displayed image, assert that the file looks like the canvas, and return the file's path."""
    canvas = read_canvas(page)
    path = download_file(page)
    saved_image = render_file(path)
    assert abs(saved_image.width / saved_image.height - canvas.width / canvas.height) < 0.02
    assert compute_difference(canvas, saved_image) < 1.5
    return path


def make_thumbnail(image):
    image = image if isinstance(image, Image.Image) else render_file(image)
    return np.asarray(image.convert("RGB").resize((40, 30), Image.Resampling.BILINEAR), float)


def compute_difference(first_image, other, columns=slice(None)):
    return np.abs(make_thumbnail(first_image) - make_thumbnail(other))[:, columns].mean()


def send_mouse_drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def drop_files(page, files):
    transfer = page.evaluate_handle(
        """files => {
            const transfer = new DataTransfer();
            for (const [name, text] of files) {
                transfer.items.add(new File([Uint8Array.from(atob(text), (letter) => letter.charCodeAt())], name));
            }
            return transfer;
        }""",
        [[name, base64.b64encode(content).decode()] for name, content in files.items()],
    )
    page.dispatch_event("body", "drop", {"dataTransfer": transfer})
