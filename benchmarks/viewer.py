"""The viewer's latency in headless Chromium. As a script, it times the editing tools on 12 megapixels."""

import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_TIMEOUT_MS = 900_000
# Each change is timed from its event to the frame after the one that draws it.
_MEASURE_CHANGE_SCRIPT = """async ([change, count]) => {
    const getElement = (id) => document.getElementById(id);
    const { waitForRequests } = await import("./state.js");
    const setSlider = (id, value) => Object.assign(getElement(id), { value }).dispatchEvent(new Event("input"));
    const pressKey = (key) => getElement("stage").dispatchEvent(new KeyboardEvent("keydown", { key }));
    const changes = {
        focus: (step) => setSlider("focus", step / count),
        strength: (step) => setSlider("strength", (step + 1) / count),
        brush: () => ["ArrowRight", "Enter"].forEach(pressKey),
        undo: () => getElement("undo").click(),
        swap: () => getElement("swap").click(),
        zoom: (step) => pressKey(step % 2 ? "-" : "+"),
    };
    const times = [];
    for (let step = 0; step < count; step++) {
        const drawn = new Promise((resolve) => getElement("stage").addEventListener("drawn", resolve, { once: true }));
        const start = performance.now();
        changes[change](step);
        await drawn;
        await new Promise(requestAnimationFrame);
        times.push((performance.now() - start) / 1000);
        await waitForRequests();
        await new Promise((resolve) => setTimeout(resolve, 300));
    }
    return times;
}"""
_PREFETCH_SCRIPT = """async () => {
    const { loadBitmap } = await import("./loading.js");
    const { getResultPath } = await import("./state.js");
    await loadBitmap(getResultPath("layers/removed?stretched=false"));
}"""


@contextmanager
def _open_viewer(path: Path) -> Iterator[Any]:
    """Start the viewer on `path`, and yield its Playwright page."""
    from playwright.sync_api import sync_playwright

    command = [sys.executable, "-m", "seethru", "view", "--no-browser", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1366, "height": 768})
            page.set_default_timeout(_TIMEOUT_MS)
            page.goto(re.search(r"http://\S+", server.stdout.readline())[0])
            yield page
        finally:
            server.terminate()


def _select_tool(page: Any, tool: str) -> None:
    """Activate `tool`, and wait until the stage is drawn."""
    page.click(f"button[data-tool={tool}]")
    page.wait_for_selector("#stage[aria-busy=false]")
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")


def measure_focus_seconds(light_field_path: Path) -> float:
    """Return the median time from moving the focus slider to the frame that shows the new image."""
    with _open_viewer(light_field_path) as page:
        _select_tool(page, "focus")
        return statistics.median(page.evaluate(_MEASURE_CHANGE_SCRIPT, ["focus", 20]))


def measure_tool_seconds(photo_directory: Path) -> dict[str, list[float]]:
    """Return each tool's durations. A cancel is timed until the server responds, when its worker has exited."""
    with _open_viewer(photo_directory) as page:
        _select_tool(page, "brush")
        page.evaluate(_PREFETCH_SCRIPT)
        times = {
            change: page.evaluate(_MEASURE_CHANGE_SCRIPT, [change, 10])
            for change in ("strength", "brush", "undo", "swap", "zoom")
        }
        page.select_option("[name=capture]", "fixed")
        page.wait_for_selector("#stage-name:visible:not(:text('starting'))")
        start = time.perf_counter()
        page.request.post(page.url.split("#")[0] + "api/cancel")
        return times | {"cancel": [time.perf_counter() - start]}


if __name__ == "__main__":
    from inputs import write_glass_photos

    with tempfile.TemporaryDirectory() as temporary_directory:
        write_glass_photos(Path(temporary_directory), 4)
        print("| Change | Median | Slowest |\n|---|--:|--:|")
        for name, seconds in measure_tool_seconds(Path(temporary_directory, "in")).items():
            print(f"| {name} | {1000 * statistics.median(seconds):.0f} ms | {1000 * max(seconds):.0f} ms |")
