"""Facts about the built-in data sets."""

from dataclasses import dataclass

CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR_STD = (0.2023, 0.1994, 0.2010)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

DIGIT_CLASSES = tuple("0123456789")
FASHION_CLASSES = (
    "T-shirt",  # Zalando's "T-shirt/top" could not be a folder's name.
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


@dataclass(frozen=True)
class Download:
    """Where to get a built-in data set from torchvision."""

    torchvision_class: str
    folder: str
    """Where torchvision puts it, below the root."""


DOWNLOADS = {
    "mnist": Download("MNIST", "MNIST"),
    "fashion-mnist": Download("FashionMNIST", "FashionMNIST"),
    "cifar10": Download("CIFAR10", "cifar-10-batches-py"),
    "cifar100": Download("CIFAR100", "cifar-100-python"),
}
