import pytest

from fedgant.server.logic.admission import Applicant, Contested, DataOffer, admit
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.refusal import RefusalError
from support.states import after, joined, new_run

SHARDS = new_run(clients=2, shard_sizes=(30, 20))


def lessee(ticket, name=None):
    return Applicant(ticket, name, None)


def owner(ticket, name=None, data="a", samples=80):
    return Applicant(ticket, name, DataOffer(samples, data, "photos"))


def seated(state, *applicants):
    for applicant in applicants:
        state = after(state, admit(state, applicant, Attendance(set(state.clients))))
    return state


def test_identical_clients_get_a_shard_each_and_its_name():
    clients = seated(SHARDS, lessee("1"), lessee("2")).clients.values()
    assert [(c.name, c.shard, c.samples) for c in clients] == [
        ("shard-1", 0, 30),
        ("shard-2", 1, 20),
    ]


def test_a_client_named_after_a_shard_gets_it():
    assert admit(SHARDS, lessee("1", "shard-2"), Attendance(set())).shard == 1


def test_a_repeated_join_takes_no_second_seat():
    assert list(seated(SHARDS, lessee("1"), lessee("1")).clients) == ["shard-1"]


def test_a_new_lessee_takes_over_from_a_dead_one_only():
    full = seated(SHARDS, lessee("1"), lessee("2"))
    assert admit(full, lessee("3"), Attendance({"shard-1"})).name == "shard-2"
    assert admit(full, lessee("3"), Attendance(set(full.clients))).holders == set(full.clients)


@pytest.mark.parametrize("name", ["a", None])
def test_a_restarted_client_gets_back_in_unless_its_twin_is_alive(name):
    state = after(new_run(), joined("a"))
    assert admit(state, owner("new", name), Attendance(set())).name == "a"
    assert isinstance(admit(state, owner("new", name), Attendance({"a"})), Contested)


def test_a_count_is_fixed_at_the_first_join():
    state = after(new_run(), joined("a", samples=80))
    assert admit(state, owner("new", "a", samples=8000), Attendance(set())).samples == 80


def test_unnamed_clients_get_distinct_names():
    state = seated(new_run(), owner("1", data="x"), owner("2", data="y"))
    assert list(state.clients) == ["photos", "photos-2"]


@pytest.mark.parametrize(
    ("clients", "applicant", "expected"),
    [
        (2, owner("new", "a", data="other"), "has joined with other data"),
        (2, owner("new", "b", samples=0), "at least 8 images"),
        (2, lessee("new"), "no shards to lease"),
        (1, owner("new", "b", data="b"), "already has its 1 client"),
    ],
)
def test_refusals(clients, applicant, expected):
    with pytest.raises(RefusalError, match=expected):
        admit(after(new_run(clients=clients), joined("a")), applicant, Attendance(set()))
