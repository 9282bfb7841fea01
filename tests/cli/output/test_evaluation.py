import re

import torch

from fedgant.cli.output.evaluation import print_metrics, sample_size
from fedgant.common.evaluation.metrics import metrics_of
from fedgant.common.evaluation.sums import Sums
from support.answers import made_up, pooled


def test_two_classes_with_names_that_stay_text(capsys):
    logits = torch.tensor([[2.0, 0], [1, 0], [0, 1], [0, 2], [3, 0]])
    found = metrics_of(Sums.of(logits, torch.tensor([0, 0, 0, 1, 1]), torch.arange(5) // 2))
    print_metrics(found, ["[red]", "b\x1b"], is_multi_label=False)
    text = re.sub(" +", " ", capsys.readouterr().out)
    assert sample_size(found) == "5 images of 3 patients or groups"
    assert "Balanced accuracy 58.3% " in text
    assert re.search(r"b\ufffd 2 2 50.0% \(9 to 91\) 50.0% \(\d+ to \d+\) 0.500", text)
    assert re.search(r"True class As \[red\] As b\ufffd\n.*\n\[red\] 2 1\nb\ufffd 1 1", text)
    assert f"80% {found.thresholds[0].threshold} 100.0% (34 to 100) 0.0% 40.0%" in text
    assert "\x1b" not in text


def test_many_classes_show_only_the_worst_and_multi_label_its_counts(capsys):
    print_metrics(
        metrics_of(pooled(*made_up(900, 50))), list(map(str, range(50))), is_multi_label=False
    )
    text = capsys.readouterr().out
    assert "These 30 of the 50 classes have the lowest recall." in text
    assert "True class" not in text
    found = metrics_of(pooled(*made_up(90, 2, is_multi_label=True)))
    print_metrics(found, "ab", is_multi_label=True)
    text = re.sub(" +", " ", capsys.readouterr().out)
    assert "b {} {} {} {}".format(*found.confusion[1]) in text
