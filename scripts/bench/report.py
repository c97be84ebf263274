"""The report's size and response on the reference logs, and its cost at 613,000 rows.

    python -m scripts.bench.report [NAME...] [--inputs FOLDER]

Needs `chromium` on the PATH. Exits with 1 if a figure misses its target.
"""

import argparse
import functools
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from scripts.bench.scale import Inputs, at_ten_times
from scripts.bench.targets import Figure, measure, parse_names, usage_of
from scripts.common import SHAPELOG

ROUNDS = 5
FILTERS = {
    "model": "hf_Bert",
    "suite": "torchbench",
    "mode": "train",
    "phase": "forward",
    "family": "gemm",
    "dtype": "bf16",
}
# `figures` holds, for each value of a filter, what the page gave plotly to draw.
HELPERS = """() => {
    window.figures = {};
    window.choose = (name, value) => {
        const select = document.querySelector(`#filters [name=${name}]`);
        select.value = value;
        select.dispatchEvent(new Event("change"));
    };
    window.capture = (name, value) => {
        const react = Plotly.react, found = figures[value] = [];
        Plotly.react = (plot, ...figure) => {
            found.push([plot, structuredClone(figure)]);
            return react(plot, ...figure);
        };
        choose(name, value);
        Plotly.react = react;
    };
    window.prepare = (value) => {
        window.next = figures[value].map(([plot, figure]) => [plot, ...structuredClone(figure)]);
    };
    window.redraw = () => next.forEach((figure) => Plotly.react(...figure));
    window.painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
}"""


class Stopwatch:
    """The CPU time of the page's own thread, from an action until its result has been painted."""

    def __init__(self, page: Page) -> None:
        self._page = page
        self._session = page.context.new_cdp_session(page)
        self._session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def now(self) -> float:
        metrics = self._session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")

    def seconds(self, action: str) -> float:
        start = self.now()
        self._page.evaluate(f"async () => {{ {action}; await painted(); }}")
        return self.now() - start


def filter_times(watch: Stopwatch, name: str, value: str) -> dict[str, list[tuple[float, float]]]:
    """For setting a filter and for clearing it: the page's time, and that of a bare redraw."""
    watch.seconds(f"capture({name!r}, {value!r}); capture({name!r}, '')")
    times: dict[str, list[tuple[float, float]]] = {value: [], "": []}
    for _ in range(ROUNDS):
        for old, new in ("", value), (value, ""):
            whole = watch.seconds(f"choose({name!r}, {new!r})")
            watch.seconds(f"prepare({old!r}); redraw(); prepare({new!r})")
            times[new].append((whole, watch.seconds("redraw()")))
    return times


def on_the_bundle(out: Path) -> Iterator[Figure]:
    used = usage_of(*SHAPELOG, "report", "--logs", "reference", "--out", out)
    yield Figure("report of the bundle, seconds", used.seconds)
    yield Figure("report of the bundle, MB", out.stat().st_size / 1e6, most=10)
    chromium = shutil.which("chromium") or sys.exit("install chromium, and put it on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        start = time.monotonic()
        page.goto(out.as_uri())
        page.wait_for_selector("body[data-ready]")
        yield Figure("opening it, seconds of wall time", time.monotonic() - start)
        page.evaluate(HELPERS)
        watch = Stopwatch(page)
        slowest = 0.0
        for name, value in FILTERS.items():
            for new, pairs in filter_times(watch, name, value).items():
                what = f"filtering by {name}" if new else f"clearing {name}"
                ratio = statistics.median(whole / bare for whole, bare in pairs)
                slowest = max(slowest, statistics.median(whole for whole, _ in pairs))
                yield Figure(f"{what} / a bare redraw", ratio, most=3)
        yield Figure("the slowest of those, seconds", slowest)


def at_scale(inputs: Inputs, out: Path) -> Iterator[Figure]:
    yield from at_ten_times("report", lambda n: ["report", "--logs", inputs.log(n), "--out", out])
    yield Figure("its page, MB", out.stat().st_size / 1e6)


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        inputs, out = Inputs(Path(scratch)), Path(scratch, "report.html")
        measurements = {
            "bundle": functools.partial(on_the_bundle, out),
            "scale": functools.partial(at_scale, inputs, out),
        }
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument(
            "--inputs", type=Path, default=scratch, help="keep the large inputs here, to reuse them"
        )
        arguments = parse_names(parser, measurements)
        inputs.folder = arguments.inputs
        return measure(measurements, arguments.names)


if __name__ == "__main__":
    sys.exit(main())
