import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fedgant.common.errors import FedgantError, InputError
from fedgant.server.storage.store import FORMAT_VERSION, Store
from support.states import after, auditioned, closed, joined, new_run, opened, pushed


@pytest.fixture
def store():
    store = Store(Path("a run?#%.sqlite"))
    store.create(new_run("samples").charter)
    return store


def test_the_state_is_rebuilt_from_its_events(store):
    name = "'); DROP TABLE events; --"
    events = [joined(name), *auditioned(name), opened([name]), pushed(name, 1), *closed("m1")]
    for event in events:
        store.append(event)
    assert Store(store.path).load() == after(new_run("samples"), *events)


def test_a_newer_format_asks_for_an_upgrade(store):
    with closing(sqlite3.connect(store.path)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(InputError, match="Upgrade fedgant"):
        store.load()


def test_a_damaged_store_is_named(store):
    store.path.write_bytes(b"rubbish" * 100)
    with pytest.raises(FedgantError, match="Cannot use the store"):
        store.load()


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE charter SET json = json_set(json, '$.settings.training.scaffold', 1)",
        """INSERT INTO events (json) VALUES ('{"kind": "run-amended"}')""",
    ],
)
def test_an_unknown_setting_or_event_asks_for_an_upgrade_with_no_new_format(store, change):
    with closing(sqlite3.connect(store.path)) as database, database:
        database.execute(change)
    with pytest.raises(InputError, match=r"does not know\. Upgrade fedgant"):
        store.load()
