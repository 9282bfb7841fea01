import io

import pytest
from rich.console import Console

from fedgant.cli.output import progress
from fedgant.common.documents.status import Progress, RunStatus

GANT = Progress(label="GANT steps", done=250, total=1000, seconds_left=75)
SCORING = RunStatus(
    run_id="run",
    phase="scoring",
    waiting_for="the scores",
    total_clients=1,
    total_rounds=1,
    progress=GANT,
)


@pytest.fixture
def screen(monkeypatch):
    def open_screen(is_terminal):
        file = io.StringIO()
        console = Console(file=file, force_terminal=is_terminal, _environ={"TERM": "xterm"})
        monkeypatch.setattr(progress, "console", console)
        monkeypatch.setattr(progress, "say", console.print)
        return file

    return open_screen


def test_a_terminal_gets_a_live_bar_with_the_time_left(screen):
    output = screen(is_terminal=True)
    with progress.ProgressDisplay() as display:
        display.show(SCORING)
    assert all(part in output.getvalue() for part in ("250/1000", "━", "about 1m 15s left"))


def test_a_log_gets_a_plain_line_now_and_then(screen, monkeypatch):
    output, clock = screen(is_terminal=False), [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with progress.ProgressDisplay() as display:
        for clock[0] in range(15):
            display.show(SCORING)
    assert output.getvalue().splitlines()[1:] == [
        "GANT steps 250/1000  about 1m 15s left; waiting for the scores"
    ]
