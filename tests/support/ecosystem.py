"""Small models for 1x28x28 images, each with a habit of some library's models."""

from torch import nn


class _Versioned(nn.Linear):
    """It has extra state that is no tensor and, like MNASNet, must be told its version."""

    def get_extra_state(self):
        return {"format": 2}

    def set_extra_state(self, state):
        assert state == {"format": 2}

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 1
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def with_versioned_layer(num_classes):
    return nn.Sequential(nn.Flatten(), _Versioned(784, num_classes))
