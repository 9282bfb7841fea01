"""A pretrained model from timm (`pip install timm`), for pretrained.yaml."""

import timm


def build(num_classes, in_channels):
    return timm.create_model(
        "resnet18.a1_in1k", pretrained=True, num_classes=num_classes, in_chans=in_channels
    )
