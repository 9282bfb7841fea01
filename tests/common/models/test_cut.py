import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

from fedgant.common.models import classifier as classifier_module
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.layers import freeze, frozen_tensors
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors.state_dicts import load_weights, snapshot

SPEC = ImageSpec(classes=("a", "b", "c"), shape=(3, 32, 32))
X = torch.randint(256, (5, *SPEC.shape), generator=torch.Generator().manual_seed(1)).byte()


def frozen_classifier(model, layers):
    frozen = frozen_tensors(model, layers, 3)
    freeze(model, frozen)
    return Classifier(model, SPEC, torch.device("cpu")), frozen


def backbone():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Own(nn.Module):
    """A backbone and a head, joined by `code`."""

    def __init__(self, code):
        super().__init__()
        self.body, self.other, self.fc, self.code = backbone(), backbone(), nn.Linear(8, 3), code
        self.shift = nn.Parameter(torch.zeros(3))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        return self.code(self, x)


def own(code):
    return lambda: Own(code)


def from_timm(name, **arguments):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=3, **arguments)


def from_torchvision(name):
    return lambda: torchvision.models.get_model(name, num_classes=3)


def small_vit():
    return torchvision.models.VisionTransformer(32, 8, 3, 2, 16, 32, dropout=0.2, num_classes=3)


def small_convnext():
    blocks = [torchvision.models.convnext.CNBlockConfig(8, None, 2)]
    return torchvision.models.ConvNeXt(blocks, stochastic_depth_prob=0.5, num_classes=3)


def with_deep_head():
    head = nn.Dropout(0.5, inplace=True), nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)
    return nn.Sequential(backbone(), nn.Sequential(*head))


BODY = ["body", "other"]
TINY_VIT = {"img_size": 32, "depth": 3, "embed_dim": 24, "drop_rate": 0.5, "drop_path_rate": 0.5}
CUTS = {
    "resnet": (from_torchvision("resnet18"), ["backbone"], 512),
    "half a resnet": (from_torchvision("resnet18"), ["conv1", "bn1", "layer[123]"], 256 * 2 * 2),
    "stochastic depth": (from_torchvision("efficientnet_b0"), ["backbone"], 1280),
    "convnext": (small_convnext, ["backbone"], 8),
    "vit with a head of zeros": (small_vit, ["backbone"], 16),
    "timm's vit": (from_timm("vit_tiny_patch16_224", **TINY_VIT), ["backbone"], 24),
    "within a block": (
        from_timm("vit_tiny_patch16_224", **TINY_VIT),
        ["cls_token", "pos_embed", "patch_embed", "blocks.[01]", "blocks.2.norm1"],
        5 * 24,
    ),
    "deep head": (with_deep_head, ["0"], 8),
    "bfloat16": (lambda: with_deep_head().bfloat16(), ["0"], 8),
    "dropout as a function": (
        own(lambda m, x: m.fc(functional.dropout(m.body(x), 0.5, m.training))),
        BODY,
        8,
    ),
    "head as a function": (own(lambda m, x: m.body(x)[:, :3] + m.shift), BODY, 8),
    "two passes": (own(lambda m, x: m.fc(m.body(x) + m.body(x.flip(3)))), BODY, 8),
    "view": (own(lambda m, x: m.fc(m.body[0](x).view(len(x), -1)[:, :8])), BODY, 8),
}


@pytest.mark.parametrize("name", CUTS)
def test_the_head_alone_gives_the_models_logits_and_keeps_its_dropout(name):
    build, layers, values = CUTS[name]
    torch.manual_seed(0)
    classifier, frozen = frozen_classifier(build(), layers)
    before = snapshot(classifier.model)
    assert classifier.keep_features(frozen, for_training=True) is None
    assert classifier.cut.values == values
    torch.testing.assert_close(snapshot(classifier.model), before, rtol=0, atol=0)
    for weight in classifier.parameters():
        if weight.requires_grad:
            weight.detach().normal_(std=0.1)
    features = torch.cat([classifier.features(x) for x in X.split(3)])
    whole = classifier.eval()(X)
    rounding = 0.02 if name == "bfloat16" else 1e-5
    torch.testing.assert_close(classifier.predict_from(features), whole, rtol=0, atol=rounding)
    classifier.train()
    first, second = (classifier.head(features * 1e12 / features.norm()) for _ in range(2))
    is_random = {"stochastic depth", "timm's vit", "within a block", "deep head", "bfloat16"}
    assert first.equal(second) != (name in is_random | {"dropout as a function"})


def with_changing_statistics():
    return (
        nn.Sequential(nn.BatchNorm2d(3), backbone()).requires_grad_(False).append(nn.Linear(8, 3))
    )


def with_a_way_around():
    model = Own(lambda m, x: m.fc(m.body(x)) + m.shift * x.mean())
    # The way around adds nothing yet, and would once `shift` has been trained.
    assert not model.shift.any()
    return model


def with_a_hook():
    model = Own(lambda m, x: m.fc(m.body(x) + m.early))
    model.body[2].register_forward_hook(
        lambda _, __, out: setattr(model, "early", out.amax((2, 3)))
    )
    return model


def with_running_spread(model, x):
    if model.training:
        model.scale.lerp_(x.std(), 0.1)
    return model.fc(model.body(x))


REFUSALS = {
    "a hook": (with_a_hook, BODY, "values that an earlier layer or a hook has stored"),
    "a buffer that follows the images": (own(with_running_spread), BODY, "does not train as"),
    "trained first": (from_torchvision("resnet18"), ["layer?"], "training reaches back to conv1,"),
    "too little": (from_torchvision("resnet18"), ["conv1", "bn1"], "back to layer1.0.conv1,"),
    "statistics": (with_changing_statistics, [], "the statistics of 0 still change"),
    "trained token": (small_vit, ["conv_proj", "encoder"], "a trained parameter is used before"),
    "a way around": (with_a_way_around, BODY, "its head alone does not give"),
    "batch statistics": (
        lambda: nn.Sequential(
            nn.BatchNorm2d(3, track_running_stats=False), backbone(), nn.Linear(8, 3)
        ),
        ["0", "1"],
        "other features",
    ),
    "noise": (
        own(lambda m, x: m.fc(m.body(x + m.training * torch.rand_like(x)))),
        BODY,
        "other features in training",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_model_that_cannot_be_cut_is_left_whole_and_the_reason_is_given(name):
    build, layers, reason = REFUSALS[name]
    classifier, frozen = frozen_classifier(build(), layers)
    before, logits = snapshot(classifier.model), classifier.predict(X)
    assert reason in classifier.keep_features(frozen, for_training=True)
    torch.testing.assert_close(snapshot(classifier.model), before, rtol=0, atol=0)
    assert classifier.predict(X).equal(logits)


def test_an_auxiliary_head_gets_the_statistics_that_it_has_in_the_whole_model():
    def code(model, x):
        logits = model.fc(model.middle(early := model.body(x)))
        return (logits, model.auxiliary(early)) if model.training else logits

    model = Own(code)
    model.middle, model.auxiliary = nn.Linear(8, 8), nn.BatchNorm1d(8)
    classifier, frozen = frozen_classifier(model, [*BODY, "middle"])
    assert classifier.keep_features(frozen, for_training=True) is None
    features, before = classifier.features(X), snapshot(model)
    classifier.train().head(features)
    found = snapshot(model)
    load_weights(model, before)
    classifier(X)
    torch.testing.assert_close(found, snapshot(model))


@pytest.fixture
def counted():
    """A classifier with a cut, and the number of images that its backbone has been run on."""
    classifier, frozen = frozen_classifier(Own(lambda m, x: m.fc(m.body(x * m.scale))), BODY)
    classifier.keep_features(frozen)
    sizes = []
    classifier.model.body[0].register_forward_hook(lambda _, __, out: sizes.append(len(out)))
    return classifier, sizes


def test_features_are_kept_until_the_backbone_changes(counted):
    classifier, sizes = counted
    weights = snapshot(classifier.model)
    for change, runs in [("fc.bias", 1), ("fc.weight", 0), ("body.0.bias", 1), ("scale", 1)]:
        weights[change] += 1
        load_weights(classifier.model, weights)
        sizes.clear()
        logits = classifier.predict(X)
        assert sum(sizes) == runs * len(X)
        torch.testing.assert_close(logits, classifier(X))
    sizes.clear()
    part = classifier.select(X, torch.tensor([3, 1]))
    torch.testing.assert_close(classifier.predict(part), logits[[3, 1]])
    assert not sizes


def test_with_no_room_the_logits_are_the_same_to_the_bit(counted, monkeypatch):
    classifier, sizes = counted
    monkeypatch.setattr(classifier_module, "MAX_FEATURE_BYTES", len(X) * 8 * 4)
    kept, other = classifier.predict(X), X.clone()
    assert classifier.predict(other).equal(kept)
    assert classifier.predict(other).equal(kept)
    assert sum(sizes) == 3 * len(X)


def test_a_cut_that_fails_on_the_real_images_is_not_used():
    def code(model, x):
        logits, is_black = model.fc(model.body(x)), x.amax((1, 2, 3)) == 0
        return logits + is_black[:, None] if is_black.any() else logits

    classifier, frozen = frozen_classifier(Own(code), BODY)
    assert classifier.keep_features(frozen) is None
    # Only the last batch has such an image.
    classifier.batch_size, x = 2, torch.cat([X, torch.zeros_like(X[:1])])
    torch.testing.assert_close(classifier.predict(x), classifier(x))
