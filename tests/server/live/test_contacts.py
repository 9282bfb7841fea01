import math
from types import SimpleNamespace

import pytest

from fedgant.server.live.contacts import Contacts, Stated
from fedgant.server.logic.tasks import Task


@pytest.fixture
def beat():
    clock = SimpleNamespace(seconds=lambda: clock.now)
    contacts = Contacts(clock)

    def heartbeat(at, round_number=1, **stated):
        clock.now = at
        contacts.note_heartbeat("a", Stated(**stated), 1000 + at)
        contacts.note_task("a", Task("TRAIN", round_number))
        return contacts.latest["a"]

    heartbeat(0)
    return heartbeat


def test_the_pace_leaves_out_the_download_and_the_wait_for_an_epoch(beat):
    assert beat(100, progress=0).ends_at is None
    assert beat(200, progress=0.25).ends_at is None
    assert beat(205, progress=0.26).ends_at is None
    assert beat(300, progress=0.5).ends_at == 1500
    assert beat(390, progress=0.5).ends_at == 1500


def test_progress_lapses_with_its_task_and_the_pace_with_a_restart(beat):
    beat(10, progress=0.25)
    assert beat(110, progress=0.5).ends_at
    assert beat(120, progress=0.1).ends_at is None
    later = beat(130, round_number=2, progress=0.9, device="CPU")
    assert (later.progress, later.ends_at, later.device) == (None, None, "CPU")


@pytest.mark.parametrize("figure", [math.nan, math.inf, -1, 1e300])
def test_what_a_client_states_is_bounded(beat, figure):
    device = "\x1b[2J\N{RIGHT-TO-LEFT OVERRIDE}GPU\n" + "x" * 10**6
    contact = beat(1, device=device, progress=figure, images_per_second=figure)
    assert (contact.progress, contact.images_per_second) == (None, None)
    assert contact.device == "[2JGPU" + "x" * 51
