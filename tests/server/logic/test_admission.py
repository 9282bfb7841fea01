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


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("north", "north "),
        (" north", "north"),
        ("north", "North"),
        ("St Mary's", "St  Mary\N{RIGHT SINGLE QUOTATION MARK}s"),
        ("lab-1", "lab\N{EN DASH}1"),
        ("Zürich", "Zu\N{COMBINING DIAERESIS}rich"),
        ("north", "n\N{CYRILLIC SMALL LETTER O}rth"),
        ("north", "\N{FULLWIDTH LATIN SMALL LETTER N}orth"),
        ("north", "north\N{VARIATION SELECTOR-16}\N{HANGUL FILLER}"),
    ],
)
def test_a_name_that_looks_like_a_joined_or_invited_one_is_refused(first, second):
    state, newcomer = after(new_run(), joined(first)), owner("new", second, data=second)
    with pytest.raises(RefusalError, match="looks like"):
        admit(state, newcomer, Attendance(set()))
    with pytest.raises(RefusalError, match="looks like"):
        admit(new_run(), newcomer, Attendance(set(), (first,), {first}))
    # An earlier release let both in, and each can come back.
    assert admit(after(state, joined(second)), newcomer, Attendance(set())).name == second


def test_names_that_a_reader_can_tell_apart_all_join():
    names = ["north", "north 2", "north2", "Zurich", "Zürich", "北", "南", "север"]
    state = seated(new_run(clients=8), *(owner(name, name, data=name) for name in names))
    assert list(state.clients) == names


def test_a_name_that_is_made_up_looks_like_no_other():
    state = after(new_run(), joined("Photos "))
    assert admit(state, owner("new"), Attendance(set())).name == "photos-2"
