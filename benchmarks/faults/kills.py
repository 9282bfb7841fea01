"""Kills coordinators and clients at random moments, and compares each run with an undisturbed one.

    python -m benchmarks.faults.kills [KILLS] [SEED] [--modes NAME...]

A moment is a phase, one of that phase's events, and a random part of the time to the next event.
Finished runs are kept in benchmarks/cache/, so the same command carries on.
"""

import argparse
import functools
import itertools
import json
import math
import random
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.faults.modes import MODES
from fedgant.common.masking.rules import STAGES
from fedgant.server.logic import events

CACHE = Path(__file__).parents[1] / "cache" / "kills"
KILLS_PER_RUN = 8
OPERATOR_SECONDS = 0.2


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


def phase_after(passed, trial):
    kinds = Counter(event.kind for event in passed)
    if kinds["run-scored"]:
        return "collecting"
    if kinds["evaluation-opened"] > kinds["evaluation-closed"]:
        return "evaluating"
    if kinds["retraining-opened"] > kinds["retraining-ended"]:
        return "retraining"
    if kinds["round-closed"] == trial.rounds:
        return "scoring"
    if kinds["round-sealed"] > kinds["round-closed"]:
        return "aggregating"
    if kinds["roster-fixed"] > kinds["round-sealed"]:
        return STAGES[1 + kinds["masking-advanced"] - 3 * kinds["round-sealed"]]
    if kinds["round-opened"]:
        return "training"
    return "auditions" if kinds["client-joined"] == len(trial.clients) else "joining"


class Undisturbed:
    def __init__(self, folder, mode):
        self.mode, self.trial = mode, mode.set_up(folder)
        reached = {}

        def note_the_time():
            reached.setdefault(len(list(milestones(self.trial.history()))), time.monotonic())

        self.trial.play(note_the_time)
        passed, self.stretches = list(milestones(self.trial.history())), {}
        for (count, start), (_, end) in itertools.pairwise(reached.items()):
            phase = phase_after(passed[:count], self.trial)
            self.stretches.setdefault(phase, []).append((count, end - start))

    def draw_moments(self, chance):
        phases = chance.choices(self.mode.phases or list(self.stretches), k=KILLS_PER_RUN)
        stretches = [chance.choice(self.stretches[phase]) for phase in phases]
        return sorted((count, chance.uniform(0, seconds)) for count, seconds in stretches)


def disturb(folder, undisturbed, chance):
    trial, moments = undisturbed.mode.set_up(folder), undisturbed.draw_moments(chance)
    kills, due, operator, operator_due = [], None, None, math.inf

    def kill(victims, phase):
        roles = {trial.coordinator: "coordinator", trial.operator: "operator"}
        for victim in (victim for victim in victims if victim.code is None):
            victim.kill()
            kills.append([roles.get(victim, "client"), phase])

    def meddle():
        nonlocal due, operator, operator_due
        # An operator's command is too short for the random moments, so each gets a kill of its own.
        if trial.operator is not operator:
            operator = trial.operator
            operator_due = time.monotonic() + chance.uniform(0, OPERATOR_SECONDS)
        if operator and time.monotonic() >= operator_due:
            operator_due = math.inf
            kill(chance.sample([operator, trial.coordinator], chance.choice([1, 2])), "amending")
        passed = list(milestones(trial.history()))
        if not moments or len(passed) < moments[0][0]:
            return
        due = due or time.monotonic() + moments[0][1]
        if time.monotonic() >= due:
            del moments[0]
            due, client = None, chance.choice(trial.clients)
            victims = chance.choices([[trial.coordinator], [client], trial.commands], [5, 5, 1])[0]
            kill(victims, phase_after(passed, trial))

    trial.play(meddle)
    wrong = trial.differences(undisturbed.trial) + trial.verify()
    counts = {"acknowledged": len(trial.acknowledged()), "resumed": trial.resumed_transfers()}
    return {"kills": kills, "wrong": wrong} | counts


def main(wanted, seed, modes):
    work, results_file = CACHE / f"work-{seed}", CACHE / f"results-{seed}.jsonl"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    results_file.touch()
    results = [json.loads(line) for line in results_file.read_text().splitlines()]
    results = [result for result in results if result["mode"] in modes]
    undisturbed = functools.cache(lambda mode: Undisturbed(work / mode, MODES[mode]))
    while sum(len(result["kills"]) for result in results) < wanted:
        runs = Counter(result["mode"] for result in results)
        mode = min(modes, key=runs.__getitem__)
        chance, folder = random.Random(f"{seed} {mode} {runs[mode]}"), work / f"{mode}-{runs[mode]}"
        results.append(result := {"mode": mode} | disturb(folder, undisturbed(mode), chance))
        with results_file.open("a") as file:
            print(json.dumps(result), file=file)
        print(f"{folder}: {len(result['kills'])} kills, {result['wrong'] or 'sound'}", flush=True)
        if not result["wrong"]:
            shutil.rmtree(folder)
    return summarise(results)


def summarise(results):
    kills = Counter(tuple(kill) for result in results for kill in result["kills"])
    for (role, phase), count in sorted(kills.items()):
        print(f"{role:12} {phase:12} {count:4}")
    for mode, count in Counter(r["mode"] for r in results for _ in r["kills"]).items():
        print(f"{mode:25} {count:4}")
    resumed = sum((Counter(result["resumed"]) for result in results), Counter())
    print(f"{resumed['upload']} uploads and {resumed['download']} downloads were resumed.")
    failed = sum(bool(result["wrong"]) for result in results)
    print(
        f"{kills.total()} kills in {len(results)} runs, with "
        f"{sum(result['acknowledged'] for result in results)} acknowledged diffs. "
        f"{failed} runs went wrong."
    )
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wanted", nargs="?", type=int, default=300, metavar="KILLS")
    parser.add_argument("seed", nargs="?", type=int, default=0, metavar="SEED")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    sys.exit(main(**vars(parser.parse_args())))
