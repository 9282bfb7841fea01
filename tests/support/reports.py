"""Reports without a run: the released ones, and made-up ones of any size."""

import json
import random
import tarfile
from pathlib import Path

from fedgant.common.config.settings import Settings
from fedgant.server.logic.terms import public_settings

AWKWARD_NAMES = (
    "<script>document.title='run'</script>",
    '"><img src=x onerror=alert(1)>',
    "=1+1",
    "{=1}",
    "https://example.org/a",
    "$x^$ [bold]b[/bold] :smile:",
    "<r>&</r>",
    "{{ 7 * 7 }}",
    "007",
    "東京大学医学部附属病院",
    "مستشفى الملك (2)",
    "W" * 100,
)
RELEASED = Path(__file__).parents[1] / "system" / "released"


def released(version, folder):
    with tarfile.open(RELEASED / f"format-{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def made_up_report(names=("a", "b", "c"), classes=("cat", "dog"), rounds=3):
    """The shares fall from the first client to the last, which misses every third round."""
    draw = random.Random(0).random
    weights = range(len(names), 0, -1)
    total = sum(weights)

    def client(name, share):
        held = [draw() ** 3 for _ in classes]
        return {
            "name": name,
            "samples": round(5000 * share) + 8,
            "share": share,
            "share_interval": [0.9 * share, 1.1 * share],
            "payout": f"{60_000 * share:.2f}",
            "shapley": share / 2,
            "rounds_picked": rounds,
            "rounds_credited": rounds,
            "rounds_faked": 0,
            "audition_accuracy": 0.5 + share / 2,
            "gant": 0.4 + share / 2,
            "class_fractions": [part / sum(held) for part in held],
            "class_accuracy_audition": [part**0.2 for part in held],
            "flags": [],
        }

    def round_(number):
        return {
            "round": number,
            "state": "done",
            "picked": list(names),
            "reported": list(names if number % 3 else names[:-1]),
            "accuracy": 0.9 - 0.5 / number,
            "loss": 0.3 + 1 / number,
            "train_loss": 0.2 + 1.5 / number,
            "client_accuracy": 0.9 - 0.8 / number,
            "duration": 2.5,
        }

    settings = Settings.model_validate({"scoring": {"budget": 60_000}})
    return {
        "run_id": "made-up",
        "fedgant_version": "0.1.0",
        "model_sha256": "1" * 64,
        "terms_sha256": "2" * 64,
        "settings": public_settings(settings),
        "images": {"classes": list(classes), "shape": [1, 8, 8], "mean": [0], "std": [1]},
        "rounds": [round_(number + 1) for number in range(rounds)],
        "clients": [client(n, weight / total) for n, weight in zip(names, weights, strict=True)],
        "test_set_sizes": [30] * len(classes),
        "notes": [],
    }


def folder_with(report, folder):
    folder.mkdir(exist_ok=True)
    (folder / "report.json").write_text(json.dumps(report))
    return folder
