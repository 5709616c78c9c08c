"""How quickly the report's page answers with 30,000 tensors, in headless Chromium without a GPU.

python -m benchmarks.page
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.packing import training_step
from planner import lower_bound, pack
from planner.command import as_plan

# Milliseconds between frames while one action is repeated at every frame. 16.7 is the display's own rate.
FRAMES = """async (action) => {
  const canvas = document.getElementById("overlay"), box = canvas.getBoundingClientRect(), times = [];
  const at = (i) => ({ clientX: box.x + 400 + 9 * i, clientY: box.bottom - 80, cancelable: true });
  const act = {
    zoom: (i) => canvas.dispatchEvent(new WheelEvent("wheel", { ...at(0), deltaY: i < 15 ? -40 : 40 })),
    hover: (i) => canvas.dispatchEvent(new PointerEvent("pointermove", at(i))),
    select: () => document.getElementById("charts").dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowLeft" })),
    search: (i) => searchFor(String(i)),
  }[action];
  for (let i = 0; i < 30; i++) {
    const began = performance.now();
    act(i);
    await new Promise(requestAnimationFrame);
    times.push(performance.now() - began);
  }
  return times;
}"""


def main() -> None:
    buffers = training_step(30_000)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        file = Path(folder, "plan.html")
        as_plan(buffers, pack(buffers), lower_bound(buffers)).save(file)
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        began = time.perf_counter()
        page.goto(file.as_uri())
        print(f"load    {time.perf_counter() - began:.2f} s for {file.stat().st_size / 2**20:.1f} MiB")
        for action in ("zoom", "hover", "select", "search"):
            print(f"{action:7} {statistics.median(page.evaluate(FRAMES, action)):.0f} ms a frame")


if __name__ == "__main__":
    main()
