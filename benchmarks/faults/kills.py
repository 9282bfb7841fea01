"""Kills coordinators and clients at random moments, and compares each run with an undisturbed one.

    python -m benchmarks.faults.kills [KILLS] [SEED] [--masked]

A moment is a phase, one of that phase's events, and a random part of the time to the next event.
Finished runs are kept in benchmarks/cache/, so the same command carries on.
"""

import argparse
import itertools
import json
import random
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.faults.trial import Trial
from fedgant.common.masking.rules import STAGES
from fedgant.server.logic import events

CACHE = Path(__file__).parents[1] / "cache" / "kills"
KILLS_PER_RUN = 8

_SMALL = {
    "data.limit": 600,
    "data.partition": "volume",
    "federation.clients": 3,
    "federation.rounds": 4,
    "audition.epochs": 5,
    "scoring.gant.steps": 10,
}
VARIANTS = [
    _SMALL,
    _SMALL | {"federation.per_round": 2, "seed": 1},
    _SMALL | {"federation.aggregator": "median", "data.augment": "true", "seed": 2},
    _SMALL
    | {"evaluation.holdout": 0.25, "evaluation.keep": "best", "training.class_weights": "balanced"},
    _SMALL | {"scoring.method": "retraining", "scoring.evidence": "none", "scoring.folds": 2},
]
_MASKED = _SMALL | {"privacy.secure_aggregation": "true"}
MASKED_VARIANTS = [
    _MASKED,
    _MASKED | {"federation.clients": 5, "federation.per_round": 4, "compression.model": "8-bit"},
    _MASKED | {"federation.clients": 4, "evaluation.holdout": 0.25, "training.freeze": "0"},
]


def milestones(history):
    """The events that every run has, however often its processes start again."""
    seated = set()
    for event in history:
        if isinstance(event, events.ClientJoined):
            if event.name not in seated:
                seated.add(event.name)
                yield event
        elif not isinstance(event, events.RunStarted | events.PushIgnored | events.MaskingAnswered):
            yield event


def phase_after(passed, settings):
    kinds = Counter(event.kind for event in passed)
    if kinds["run-scored"]:
        return "collecting"
    if kinds["evaluation-opened"] > kinds["evaluation-closed"]:
        return "evaluating"
    if kinds["retraining-opened"] > kinds["retraining-ended"]:
        return "retraining"
    if kinds["round-closed"] == settings["federation.rounds"]:
        return "scoring"
    if kinds["round-sealed"] > kinds["round-closed"]:
        return "aggregating"
    if kinds["roster-fixed"] > kinds["round-sealed"]:
        return STAGES[1 + kinds["masking-advanced"] - 3 * kinds["round-sealed"]]
    if kinds["round-opened"]:
        return "training"
    return "auditions" if kinds["client-joined"] == settings["federation.clients"] else "joining"


class Undisturbed:
    def __init__(self, folder, settings):
        self.settings, self.trial = settings, Trial(folder, settings)
        reached = {}

        def note_the_time():
            reached.setdefault(len(list(milestones(self.trial.history()))), time.monotonic())

        self.trial.play(note_the_time)
        passed, self.stretches = list(milestones(self.trial.history())), {}
        for (count, start), (_, end) in itertools.pairwise(reached.items()):
            phase = phase_after(passed[:count], settings)
            self.stretches.setdefault(phase, []).append((count, end - start))

    def draw_moments(self, chance):
        phases = chance.choices(list(self.stretches), k=KILLS_PER_RUN)
        stretches = [chance.choice(self.stretches[phase]) for phase in phases]
        return sorted((count, chance.uniform(0, seconds)) for count, seconds in stretches)


def disturb(folder, undisturbed, chance):
    trial, moments = Trial(folder, undisturbed.settings), undisturbed.draw_moments(chance)
    kills, due = [], None

    def meddle():
        nonlocal due
        passed = list(milestones(trial.history()))
        if not moments or len(passed) < moments[0][0]:
            return
        due = due or time.monotonic() + moments[0][1]
        if time.monotonic() >= due:
            del moments[0]
            due, client = None, chance.choice(trial.clients)
            victims = chance.choices([[trial.coordinator], [client], trial.commands], [5, 5, 1])[0]
            for victim in (victim for victim in victims if victim.code is None):
                victim.kill()
                role = "coordinator" if victim is trial.coordinator else "client"
                kills.append([role, phase_after(passed, undisturbed.settings)])

    trial.play(meddle)
    wrong = trial.differences(undisturbed.trial)
    return {"kills": kills, "acknowledged": len(trial.acknowledged()), "wrong": wrong}


def main(wanted, seed, masked):
    variants, label = (MASKED_VARIANTS, f"masked-{seed}") if masked else (VARIANTS, seed)
    work, results_file = CACHE / f"work-{label}", CACHE / f"results-{label}.jsonl"
    shutil.rmtree(work, ignore_errors=True)
    references = [Undisturbed(work / f"undisturbed-{n}", v) for n, v in enumerate(variants)]
    results_file.touch()
    results = list(map(json.loads, results_file.read_text().splitlines()))
    while sum(len(result["kills"]) for result in results) < wanted:
        number = len(results)
        chance, folder = random.Random(f"{seed} {number}"), work / f"run-{number}"
        results.append(result := disturb(folder, references[number % len(references)], chance))
        with results_file.open("a") as file:
            print(json.dumps(result), file=file)
        print(
            f"{folder}: {len(result['kills'])} kills, {result['wrong'] or 'identical'}", flush=True
        )
        if not result["wrong"]:
            shutil.rmtree(folder)
    kills = Counter(tuple(kill) for result in results for kill in result["kills"])
    for (role, phase), count in sorted(kills.items()):
        print(f"{role:12} {phase:12} {count:4}")
    failed = sum(bool(result["wrong"]) for result in results)
    print(
        f"{kills.total()} kills in {len(results)} runs, with "
        f"{sum(result['acknowledged'] for result in results)} acknowledged diffs. "
        f"{failed} runs differ from the undisturbed ones."
    )
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wanted", nargs="?", type=int, default=300, metavar="KILLS")
    parser.add_argument("seed", nargs="?", type=int, default=0, metavar="SEED")
    parser.add_argument("--masked", action="store_true", help="runs with secure aggregation")
    sys.exit(main(**vars(parser.parse_args())))
