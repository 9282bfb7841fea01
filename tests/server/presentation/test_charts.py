from fedgant.common.documents.status import RoundStatus
from fedgant.common.metrics import LOSS
from fedgant.server.presentation.page.charts import MARKS, attendance, line_chart


def rounds(field, values):
    return [RoundStatus(round=n, state="done", **{field: v}) for n, v in enumerate(values, 1)]


def test_points_and_ticks_share_one_scale():
    chart = line_chart(LOSS, rounds("loss", [1.8, float("nan"), 0.5]))
    assert chart.y_ticks == {"0": 100, "0.5": 75, "1": 50, "1.5": 25, "2": 0}
    assert chart.x_ticks == {"1": 0, "2": 50, "3": 100}
    (line,) = chart.lines
    assert (line.points, line.last) == ([(0, 10), (100, 75)], "0.500")


def test_a_long_curve_is_thinned_and_keeps_its_end():
    (line,) = line_chart(LOSS, rounds("loss", [1.0] * 2999 + [0.0])).lines
    assert (len(line.points), line.points[-1]) == (500, (100, 100))


def test_one_miss_shows_in_a_long_run():
    status = rounds("picked", [("a",)] * 300)
    status = [r if r.round == 5 else r.model_copy(update={"reported": ("a",)}) for r in status]
    taking_part, idle = attendance(status, ["a", "b"]).strips
    assert taking_part.paths["missed"] == MARKS["missed"].format(1)
    assert (taking_part.reported, taking_part.picked) == (299, 300)
    assert (list(idle.paths), idle.picked) == (["idle"], 0)
