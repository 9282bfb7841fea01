"""How far the shares on GANT's test set lie from the shares on real test images.

Each federation is trained once and then scored in several ways. The figure is the part of a budget
that would go to another client: half the L1 distance between the two share vectors.
"""

import argparse
import itertools
import json
from statistics import fmean

import numpy as np
import torch
from running import CACHE, run_fedgant
from safetensors.torch import load_file

from fedgant.common.config.settings import GantSettings, ScoringSettings
from fedgant.common.data.builtin import open_builtin
from fedgant.common.data.images import Images
from fedgant.common.inference import Classifier
from fedgant.common.models import build_model
from fedgant.server.scoring.dossiers import collect_dossiers
from fedgant.server.scoring.judging import judge
from fedgant.server.scoring.pipeline import score
from fedgant.server.storage.run_folder import RunFolder

DATA_SETS = ["mnist", "fashion-mnist"]
PARTITIONS = ["volume", "classes", "label-noise", "feature-noise"]
GANS = {
    "GANT": GantSettings(),
    "GANT, minimax loss": GantSettings(generator_loss="minimax"),
    "GANT, no coverage": GantSettings(coverage=0),
    "plain GAN": GantSettings(alpha=0, beta=0, mu=0),
}


def train_federation(data, partition, seed, root):
    out = CACHE / "generated-set" / f"{data}-{partition}-{seed}"
    settings = {
        "seed": seed,
        "data.name": data,
        "data.root": root,
        "data.limit": 2000,
        "data.partition": partition,
        "federation.clients": 5,
        # The run's own scores are not used.
        "scoring.gant.steps": 1,
    }
    run_fedgant(out, settings)
    return RunFolder(out)


def distances(folder, root, gans):
    state = folder.store.load()
    plan, seed = state.charter.plan, state.settings.seed
    model = build_model(plan.model, plan.images, seed)
    classifier = Classifier(model, plan.images, torch.device("cpu"))
    dossiers = collect_dossiers(state, folder.blobs)

    def shares_of(clients):
        return np.array([client.share or 0 for client in clients])

    def shares_on(test):
        return shares_of(judge(classifier, test, dossiers, ScoringSettings(), seed, lambda _: None))

    shares = {}
    for name, gant in gans.items():
        joint, settings = load_file(folder.model), ScoringSettings(gant=gant)
        scores = score(classifier, joint, dossiers, settings, seed, lambda _: None)
        shares[name] = shares_of(scores.clients)
    shares["shared samples"] = shares_on(Images.join([d.evidence.sample_batch for d in dossiers]))
    shares["equal split"] = np.full(len(dossiers), 1 / len(dossiers))
    real = shares_on(open_builtin(state.settings.data.name, "test", root, print)[0].load())
    return {name: float(abs(vector - real).sum() / 2) for name, vector in shares.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", default="", help="holds MNIST/ and FashionMNIST/")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    torch.set_num_threads(2)
    for data in DATA_SETS:
        rows = []
        for partition, seed in itertools.product(PARTITIONS, arguments.seeds):
            folder = train_federation(data, partition, seed, arguments.data_root)
            result = folder.path / "distances.json"
            if not result.exists():
                result.write_text(json.dumps(distances(folder, arguments.data_root, GANS)))
            rows.append(json.loads(result.read_text()))
        for name in rows[0]:
            figures = [row[name] for row in rows]
            print(f"{data:14} {name:20} mean {fmean(figures):.1%}  worst {max(figures):.1%}")


if __name__ == "__main__":
    main()
