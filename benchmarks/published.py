"""The published experiments of examples/published/, each by `fedgant run`, beside their figures."""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.running import CACHE, run_fedgant
from benchmarks.scores.tables import print_table

_CONFIGS = Path(__file__).parents[1] / "examples" / "published"
_LAST_ROUNDS = 10


def run(name, config, settings):
    return run_fedgant(CACHE / "published" / name, settings, _CONFIGS / config)


def accuracies(report):
    return [row["accuracy"] for row in report["rounds"]]


def tutorial(root, seed):
    from huggingface_hub import hf_hub_download

    settings = {
        "seed": seed,
        # timm's copy of the ImageNet weights that torchvision has.
        "weights": hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors"),
        "data.name": "custom",
        "data.train": Path(root, "cifar10-jpeg", "train"),
        "data.test": Path(root, "cifar10-jpeg", "test"),
    }
    report = run(f"tutorial-{seed}", "tutorial.json", settings)
    print("Accuracy by round:", *(f"{accuracy:.1%}" for accuracy in accuracies(report)))
    rows = [
        [
            client["name"],
            f"{client['share']:.1%}",
            " to ".join(f"{end:.1%}" for end in client["share_interval"]),
            f"{client['rounds_credited']} of {client['rounds_picked']}",
        ]
        for client in report["clients"]
    ]
    print_table(["Client", "Share", "Its range", "Rounds credited"], rows)
    print(*report["notes"], sep="\n")


def mcmahan(root, seed):
    one_epoch = {"training.epochs": 1, "federation.rounds": 50}
    rows = []
    for epochs, changes, theirs in [(5, {}, 20), (1, one_epoch, 34)]:
        settings = {"seed": seed, "data.root": root} | changes
        curve = accuracies(run(f"mcmahan-{epochs}-{seed}", "mcmahan.yaml", settings))
        reached = next((n for n, accuracy in enumerate(curve, 1) if accuracy >= 0.99), None)
        ours = str(reached or f"more than {len(curve)}")
        rows.append([str(epochs), str(theirs), ours, f"{curve[theirs - 1]:.2%}"])
    print_table(["Epochs", "Their rounds to 99%", "Ours", "Our accuracy after their rounds"], rows)


def niid_bench(root, seed):
    rows = []
    for name, changes, theirs in [
        ("FedAvg", {}, "88.1% ± 0.3"),
        ("FedProx", {"training.fedprox_mu": 0.01}, "88.2% ± 0.4"),
        ("SCAFFOLD", {"training.scaffold": True}, "88.4% ± 0.3"),
    ]:
        settings = {"seed": seed, "data.root": root} | changes
        curve = accuracies(run(f"niid-{name.lower()}-{seed}", "niid-bench.yaml", settings))
        figures = max(curve), curve[-1], fmean(curve[-_LAST_ROUNDS:])
        rows.append([name, theirs, *(f"{figure:.1%}" for figure in figures)])
    titles = ["Their best round", "Ours", "Our last", f"Mean of our last {_LAST_ROUNDS}"]
    print_table(["", *titles], rows)


def main():
    parts = {"mcmahan": mcmahan, "niid-bench": niid_bench, "tutorial": tutorial}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", default="", help="holds the three data sets")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    for part in arguments.only:
        parts[part](arguments.data_root, arguments.seed)


if __name__ == "__main__":
    main()
