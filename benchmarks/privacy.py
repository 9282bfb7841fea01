"""What differential privacy at epsilon 3 costs the joint model, by `fedgant run`.

No seed decides the noise, so a second run gives another figure. It resumes from cache/privacy/.
"""

import argparse
from pathlib import Path

from benchmarks.running import CACHE, run_fedgant

MNIST = Path(__file__).parents[1] / "examples" / "private-mnist.yaml"
_HEAD = {
    "model": "examples.timm_model:build",
    "data.train": "cifar10-jpeg/train",
    "data.test": "cifar10-jpeg/test",
    "data.shape": "[3, 64, 64]",
    "data.mean": "imagenet",
    "data.std": "imagenet",
    "federation.clients": 5,
    "federation.rounds": 10,
    "training.epochs": 3,
    "training.freeze": "backbone",
    "training.momentum": 0,
    "training.lr_schedule": "linear",
    "scoring.evidence": "none",
}


def _heads(images, plain_rate, private_rate):
    """Each of the two has the best rate that was found for it."""
    both, name = _HEAD | {"data.limit": 5 * images}, f"head-{images}"
    private = {"privacy.epsilon": 3, "privacy.max_grad_norm": 8, "training.lr": private_rate}
    return {
        f"{name}-plain": (None, both | {"training.batch_size": 64, "training.lr": plain_rate}),
        f"{name}-private": (None, both | private | {"training.batch_size": images // 10}),
    }


CASES = {
    "mnist-5": (MNIST, {}),
    "mnist-1": (MNIST, {"federation.clients": 1, "training.batch_size": 1024, "training.lr": 3}),
    "mnist-5-votes": (MNIST, {"scoring.evidence": "private"}),
    **_heads(10_000, 0.2, 0.5),
    **_heads(1_000, 0.2, 0.07),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", required=True, help="holds MNIST/ and cifar10-jpeg/")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in arguments.only:
            config, settings = CASES[name]
            settings = settings | {"seed": seed, "data.root": arguments.data_root}
            report = run_fedgant(CACHE / "privacy" / f"{name}-{seed}", settings, config)
            spent = report["clients"][0]["privacy"] or {}
            figures = (
                f"{key} {spent[key]:.4g}" for key in ("epsilon", "noise_multiplier") if spent
            )
            accuracy = report["rounds"][-1]["accuracy"]
            print(f"{name:20} seed {seed}  accuracy {accuracy:.2%}", *figures, sep="  ", flush=True)


if __name__ == "__main__":
    main()
