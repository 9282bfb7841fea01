"""Large images and a pretrained backbone, which is frozen so that only heads need training."""
