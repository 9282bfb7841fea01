import pytest
import torch
from torch.nn import functional

from fedgant.client.training.augmentation import Augmenter
from fedgant.common.plan import ImageSpec


def picture(*shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8, generator=torch.manual_seed(0))


def augmented(image, augment, count=3000):
    augmenter = Augmenter(ImageSpec(classes=("a", "b"), shape=image.shape, augment=augment))
    draws = augmenter.draw(count, torch.manual_seed(0), torch.device("cpu"))
    return augmenter.apply(image.expand(count, -1, -1, -1), draws, slice(None))


def distinct(images):
    return {x.numpy().tobytes() for x in images}


def test_true_gives_every_crop_and_mirror_image_and_nothing_else():
    image = picture(3, 6, 7)
    padded = functional.pad(image, [4] * 4)
    crops = [padded[:, top : top + 6, left : left + 7] for top in range(9) for left in range(9)]
    assert distinct(augmented(image, True)) == distinct([*crops, *(x.flip(2) for x in crops)])


@pytest.mark.parametrize(("augment", "most"), [(("crop",), 8), (True, 4)])
def test_only_crop_shifts_a_large_image_by_up_to_an_eighth(augment, most):
    black_rows = (augmented(picture(1, 64, 80), augment, 200) == 0).all(3).sum(2)
    assert black_rows.max() == most


@pytest.mark.parametrize(
    ("augment", "expected"),
    [
        (False, ["1234"]),
        (("flip",), ["1234", "2143"]),
        (("vertical-flip",), ["1234", "3412"]),
        (("rotate",), ["1234", "2413", "4321", "3142"]),
    ],
)
def test_flips_and_turns(augment, expected):
    images = augmented(torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8), augment, 100)
    assert {"".join(map(str, x.flatten().tolist())) for x in images} == set(expected)


def test_an_oblong_image_takes_only_the_half_turn():
    image = picture(3, 4, 6)
    assert distinct(augmented(image, ("rotate",), 50)) == distinct([image, image.flip(1, 2)])


def test_jitter_changes_brightness_and_contrast_by_up_to_a_fifth():
    images = augmented(torch.tensor([[[50, 150]]], dtype=torch.uint8), ("jitter",)).flatten(1)
    brightness = images.mean(1) / 100
    contrast = (images[:, 1] - images[:, 0]) / 100 / brightness
    for factor in (brightness, contrast):
        assert (float(factor.min()), float(factor.max())) == pytest.approx((0.8, 1.2))
