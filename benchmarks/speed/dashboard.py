"""How quick the dashboard is in Chromium, with 1,000 clients and 2,000 rounds.

The coordinator's history and its clients are made up, since such a run takes days. Its status
calls, the `fedgant dashboard` process and the browser are the real ones.
"""

import asyncio
import gc
import itertools
import math
import multiprocessing
import random
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from statistics import median

import torch
from playwright.sync_api import sync_playwright

from benchmarks.running import scratch_folder
from benchmarks.scores.tables import print_table
from benchmarks.speed import meters
from fedgant.common.config.loader import load_settings
from fedgant.common.wire.network import Address
from fedgant.server.coordinator import Coordinator
from fedgant.server.listener import Listener
from fedgant.server.live.contacts import Stated
from fedgant.server.logic import events
from fedgant.server.logic.state import Round
from fedgant.server.logic.tasks import task_for
from fedgant.server.logic.transitions import apply
from fedgant.server.startup.preparation import create_or_resume, prepare
from fedgant.server.storage.folders import RunFolder

CLIENTS, ROUNDS = 1000, 2000
_NAMES = tuple(f"site-{number}" for number in range(1, CLIENTS + 1))
_ROUND_SECONDS = 10
_ROUNDS_ALIKE = 20
"""As many rounds in a row share their diffs, to keep the history small."""
_TRIES = 7
_WATCH_SECONDS = 30

_TIME_UPDATES = """() => {
    const [plain, times] = [show, window.updateTimes = []];
    window.versions = new Set([page.dataset.version]);
    show = (html) => {
        const start = performance.now();
        plain(html);
        document.body.offsetHeight;
        times.push(performance.now() - start);
        versions.add(page.dataset.version);
    };
}"""
_FIRST_PAINT = """() => new Promise((resolve) => new PerformanceObserver((seen) => {
    for (const paint of seen.getEntriesByName("first-contentful-paint")) resolve(paint.startTime);
}).observe({type: "paint", buffered: true}))"""
_TIME_CLICK = """([link, result]) => new Promise((resolve) => {
    const start = performance.now();
    document.querySelector(link).click();
    const look = () => document.querySelector(result)
        ? resolve(performance.now() - start) : requestAnimationFrame(look);
    look();
})"""


def diffs_of(number):
    def diff(place):
        loss = 2 * math.exp(-number / ROUNDS * 11 * (place / CLIENTS) ** 4) * random.uniform(0.8, 1)
        return events.Diff(
            file="", size=1 << 20, norm=1, epoch_losses=(loss,), base_accuracy=0.8, base_norm=10
        )

    return {name: diff(place) for place, name in enumerate(_NAMES)}


def evaluation_of(number):
    return {"accuracy": 0.9 - 0.8 / math.sqrt(number), "loss": 0.3 + 2 / math.sqrt(number)}


def with_history(state):
    for name in _NAMES:
        joined = events.ClientJoined(name=name, ticket_hash=name, samples=500, fingerprint=name)
        state = apply(state, joined)
    diffs = [diffs_of(number) for number in range(0, ROUNDS + 1, _ROUNDS_ALIKE)]
    rounds = tuple(
        replace(
            Round(number, _NAMES, state.model, opened_at=0, stage="done", duration=_ROUND_SECONDS),
            diffs=diffs[number // _ROUNDS_ALIKE],
            evaluation=evaluation_of(number),
        )
        for number in range(1, ROUNDS + 1)
    )
    return replace(state, rounds=rounds)


async def carry_on(ledger):
    """In each second, a fifth of the clients are heard from, and a tenth of them report."""
    for number in itertools.count(ROUNDS + 1):
        ledger.state = apply(ledger.state, events.RoundOpened(picked=_NAMES, at=ledger.now()))
        diffs = diffs_of(number)
        for second in range(_ROUND_SECONDS):
            for name in _NAMES[second::_ROUND_SECONDS]:
                accepted = events.DiffAccepted(name=name, round=number, diff=diffs[name])
                ledger.state = apply(ledger.state, accepted)
            for name in _NAMES[second % 5 :: 5]:
                ledger.presence.note_alive(name)
                stated = Stated("CPU", second / _ROUND_SECONDS, random.uniform(300, 900))
                ledger.contacts.note_heartbeat(name, stated, ledger.now())
                ledger.contacts.note_task(name, task_for(ledger.state, name))
            ledger.notify()
            await asyncio.sleep(1)
        closed = events.RoundClosed(
            model=ledger.state.model,
            evaluation=evaluation_of(number),
            bytes_down=0,
            at=ledger.now(),
        )
        ledger.state = apply(apply(ledger.state, events.RoundSealed()), closed)


def coordinate(path, addresses):
    async def serve():
        coordinator = Coordinator(folder, preparation, clients_outlive=True)
        coordinator.start()
        # As `fedgant serve` does, so that no collection goes through torch's objects.
        gc.freeze()
        coordinator.ledger.state = with_history(coordinator.ledger.state)
        # A coordinator that has served all along has worked out each round's status already.
        coordinator.status.now(brief=True)
        async with Listener(coordinator, Address("127.0.0.1", 0), "anyone", None) as listener:
            addresses.put(listener.address)
            await carry_on(coordinator.ledger)

    run = {"federation.clients": CLIENTS, "federation.rounds": 2 * ROUNDS}
    data = {"data.classes": ["a", "b"], "data.shape": [1, 28, 28], "scoring.evidence": "none"}
    settings = load_settings(None, defaults=run | data)
    with (folder := RunFolder(path)).claimed():
        preparation = create_or_resume(
            folder, settings, [], prepare(settings, [], torch.device("cpu"))
        )
        asyncio.run(serve())


@contextmanager
def large_run():
    """Yields its coordinator's address."""
    fresh = multiprocessing.get_context("spawn")
    with scratch_folder() as folder:
        process = fresh.Process(
            target=coordinate, args=[folder / "run", addresses := fresh.Queue()]
        )
        process.start()
        try:
            yield addresses.get(timeout=600)
        finally:
            process.kill()
            process.join()


@contextmanager
def dashboard_of(address):
    command = [
        sys.executable,
        "-um",
        "fedgant.cli",
        "dashboard",
        str(address),
        "--listen=127.0.0.1:0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http\S+", process.stdout.readline())[0]
        finally:
            process.kill()


def measure(tab, process, url):
    def first_paint():
        tab.goto(url)
        return tab.evaluate(_FIRST_PAINT)

    def click(link, result, place):
        tab.goto(url)
        return tab.evaluate(_TIME_CLICK, [link.format(place + 1), result])

    yield "First paint", f"{median(first_paint() for _ in range(_TRIES)):.0f} ms"
    size = tab.evaluate("performance.getEntriesByType('navigation')[0].toJSON()")
    sent, whole = size["encodedBodySize"] / 1000, size["decodedBodySize"] / 1000
    yield "A page or an update", f"{sent:.0f} kB sent, {whole:.0f} kB unpacked"
    yield "Elements", f"{tab.locator('*').count():,}"

    tab.evaluate(_TIME_UPDATES)
    before = meters.cpu_seconds(process.pid)
    tab.wait_for_timeout(1000 * _WATCH_SECONDS)
    load = (meters.cpu_seconds(process.pid) - before) / _WATCH_SECONDS
    times, news = tab.evaluate("[updateTimes, versions.size - 1]")
    yield f"Updates in {_WATCH_SECONDS} s", f"{len(times)}, {news} with a new status"
    yield "The browser's work for one", f"{median(times):.0f} ms, and at most {max(times):.0f}"
    yield "The dashboard's CPU meanwhile", f"{load:.0%} of a core"

    for action, link, result in [
        ("Sorting the clients", "#sort-loss", "#column-loss[aria-sort]"),
        (
            "Showing one client's curve",
            ".clients tbody tr:nth-child({}) a",
            "#loss-by-site .picked",
        ),
        ("Showing one round's names", ".history tbody:nth-of-type({}) a", ".history .because b"),
    ]:
        yield action, f"{median(click(link, result, place) for place in range(_TRIES)):.0f} ms"
    yield "The dashboard's peak memory", f"{meters.peak_bytes(process.pid) / 1e6:.0f} MB"


def main():
    with large_run() as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab, start = browser.new_page(), time.monotonic()
        with dashboard_of(address) as (process, url):
            tab.goto(url)
            tab.wait_for_selector("#loss-by-site", timeout=120_000)
            rows = [("From the command to the curves", f"{time.monotonic() - start:.1f} s")]
            print_table(["Measure", "Figure"], [*rows, *measure(tab, process, url)])


if __name__ == "__main__":
    main()
