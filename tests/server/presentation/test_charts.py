from fedgant.common.documents.status import RoundStatus
from fedgant.common.metrics import LOSS, chosen_metric
from fedgant.server.presentation.page.charts import MARKS, attendance, chosen_charts, line_chart


def rounds(field, values):
    return [RoundStatus(round=n, state="done", **{field: v}) for n, v in enumerate(values, 1)]


def test_points_and_ticks_share_one_scale():
    chart = line_chart(LOSS, rounds("loss", [1.8, float("nan"), 0.5]))
    assert chart.y_ticks == {"0": 100, "0.5": 75, "1": 50, "1.5": 25, "2": 0}
    assert chart.x_ticks == {"1": 0, "2": 50, "3": 100}
    (line,) = chart.lines
    assert (line.points, line.figure) == ([(0, 10), (100, 75)], "0.500")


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


def test_the_kept_round_is_marked_and_gives_the_legends_figure():
    status = rounds("held_out_by_site", [{"a": 0.6}, {"a": 1.0}, {}, {"a": 0.7}, {"a": 0.8}])
    status = [r.model_copy(update={"held_out": r.round / 20 + 0.7}) for r in status]
    pooled, by_site = chosen_charts(chosen_metric("auroc"), status, ["a", "untested"], kept=2)
    assert (pooled.name, pooled.kept, pooled.lines[0].figure) == ("Held-out AUROC", 25, "0.800")
    assert pooled.y_ticks == by_site.y_ticks
    (line,) = by_site.lines
    assert (line.label, line.points) == ("a", [(0, 80), (25, 0), (75, 60), (100, 40)])


def test_the_test_accuracy_is_not_drawn_twice():
    assert chosen_charts(chosen_metric("accuracy"), rounds("accuracy", [0.5]), ["a"], None) == []
