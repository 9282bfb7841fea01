import torch

from fedgant.server.scoring.generated_set import label_and_filter


def test_images_take_the_joint_models_label_and_are_filtered_within_each_class():
    of_first_class = torch.tensor([0.90, 0.45, 0.99, 0.40, 0.80, 0.95])
    probabilities = torch.stack([of_first_class, 1 - of_first_class], dim=1)
    kept = label_and_filter(torch.arange(6), probabilities, keep=0.5)
    # Image 3 is more doubtful than the dropped 0 and 4, but it is its own class's best.
    assert (kept.x.tolist(), kept.y.tolist()) == ([2, 5, 3], [0, 0, 1])


def test_the_filter_empties_no_class():
    assert label_and_filter(torch.arange(3), torch.eye(3), keep=0.01).y.tolist() == [0, 1, 2]
