"""Test accuracy by round for examples/mnist.yaml: all of MNIST, split evenly among ten clients."""

import argparse
from pathlib import Path

from running import CACHE, run_fedgant

CONFIG = Path(__file__).parents[1] / "examples" / "mnist.yaml"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", default="", help="holds MNIST/")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    settings = {"seed": arguments.seed, "data.root": arguments.data_root}
    report = run_fedgant(CACHE / f"mnist-{arguments.seed}", settings, CONFIG)
    for row in report["rounds"]:
        print(f"round {row['round']:2}  accuracy {row['accuracy']:.2%}  {row['duration']:.0f} s")
    print("shares", *(f"{client['share']:.1%}" for client in report["clients"]))


if __name__ == "__main__":
    main()
