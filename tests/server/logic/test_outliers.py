from hypothesis import given
from hypothesis import strategies as st

from fedgant.server.logic import events
from fedgant.server.logic.rounds import next_step
from support.states import after, closed, in_round_one, joined, new_run, opened, pushed


def settled(state):
    while isinstance(step := next_step(state, 0), events.DiffExcluded):
        state = after(state, step)
    return state, step


def left_out(norms, samples=(), **federation):
    """The model's norm is 10."""
    counts = dict.fromkeys(norms, 80) | dict(samples)
    state = new_run(clients=len(norms), **federation)
    state = after(state, *(joined(name, counts[name]) for name in norms), opened(norms))
    state, _ = settled(after(state, *(pushed(name, 1, norm) for name, norm in norms.items())))
    return "".join(sorted(state.rounds[0].excluded))


def test_a_diff_is_left_out_when_it_dwarfs_both_the_others_and_the_model():
    assert left_out({"a": 2, "b": 3, "x": 31}) == "x"
    assert left_out({"a": 2, "b": 3, "x": 30}) == ""
    assert left_out({"a": 0.1, "b": 0.1, "x": 10}) == ""
    assert left_out({"a": 2, "b": 3, "x": 1e9}, max_norm_ratio=None) == ""


def test_two_enormous_diffs_do_not_cover_for_each_other():
    assert left_out({"a": 1, "b": 1, "x": 1e9, "y": 1e9}) == "xy"


def test_clients_that_send_nothing_do_not_get_an_honest_one_left_out():
    assert left_out({"a": 15, "b": 0, "c": 0}) == ""
    assert left_out({"a": 15, "b": 15, "c": 1e-9}) == ""


def test_more_images_allow_a_larger_diff_but_no_claim_allows_any():
    assert left_out({"a": 0.2, "b": 0.2, "big": 29}, {"big": 720}) == ""
    assert left_out({"a": 0.2, "b": 0.2, "big": 31}, {"big": 720}) == "big"
    assert left_out({"a": 0.2, "b": 0.2, "liar": 51}, {"liar": 10**12}) == "liar"


def test_a_lone_diff_is_compared_with_the_round_before_or_else_with_the_model():
    assert (left_out({"a": 100}), left_out({"a": 101})) == ("", "a")
    state = after(new_run(clients=1), joined("a"), opened("a"), pushed("a", 1, 2), *closed("m1"))
    state, step = settled(after(state, opened("a"), pushed("a", 2, 21)))
    assert "a: it is enormous: its norm is 21, and the other diffs' is 2" in step.reason


@given(st.permutations(list({"a": 1, "b": 9, "c": 9, "d": 95, "e": 2000}.items())))
def test_the_order_of_arrival_decides_nothing(norms):
    assert left_out(dict(norms)) == "de"


def test_claiming_more_epochs_buys_nothing():
    state = after(in_round_one(), pushed("a", 1, 0.3), pushed("b", 1, 0.3))
    state, _ = settled(after(state, pushed("c", 1, 30, losses=[1.0] * 1000)))
    assert list(state.rounds[0].excluded) == ["c"]
