"""Each way to make a test set for large images, against the truth.

Passing a test set through the backbone is nearly all of the cost. So each is made once from the
evidence of one random federation, and scores that one and five more, which lack its samples.
"""

from collections import defaultdict
from statistics import fmean

import numpy as np

from benchmarks.scores.federations import Federation
from benchmarks.scores.large.candidates import Candidates
from benchmarks.scores.large.heads import Heads
from benchmarks.scores.large.tasks import TASKS
from benchmarks.scores.tables import print_table
from benchmarks.scores.truth import seed_noise
from fedgant.common.data.images import Images
from fedgant.server.report.sentences import sentence

_SIDE = 224
_DRAWS = 2
_OTHERS = (("volume", 0), ("classes", 0), ("label-noise", 0), ("random", 10), ("random", 20))
"""A scenario, and what is added to the draw."""


def cases(first_draw):
    draws = range(first_draw, first_draw + _DRAWS)
    return [(task, _SIDE, draw) for draw in draws for task in TASKS]


def measure(case):
    task, side, draw = case
    own = Heads(Federation(task, "random", draw), side)
    shared = Images.join([submission.evidence for submission in own.run.submissions])
    places = own.places_of(shared).numpy()
    others = [Heads(Federation(task, name, draw + more), side, places) for name, more in _OTHERS]
    generated, errors = Candidates(own).features(), defaultdict(list)
    for heads in (own, *others):
        errors["Equal split"].append(heads.error_of(np.ones(len(heads.data))))
        errors["By sample count"].append(heads.error_of(list(map(len, heads.data))))
        for name, features in generated.items():
            errors[name].append(heads.error_on_generated(features))
        errors["`share` on the shared samples"].append(heads.error_on_real(shared))
        errors["`share` on the truth's test images †"].append(heads.error_on_real(heads.test))
        errors["The truth, one seed against another"].append(seed_noise(heads.truths))
    histories = [history for heads in (own, *others) for history in heads.run.histories]
    return {
        "errors": errors,
        "samples": len(shared),
        "flags": [list(map(sentence, history.flags)) for history in histories],
    }


def show(results):
    by_task = [[r["errors"] for case, r in results.items() if case[0] == task] for task in TASKS]
    rows = [
        [name, *(cell for draws in by_task for cell in _cells([draw[name] for draw in draws]))]
        for name in by_task[0][0]
    ]
    print_table(["Score", *(text for task in TASKS for text in (task, "own", "worst"))], rows)
    flags = [flag for result in results.values() for own in result["flags"] for flag in own]
    print(f"Shared samples: {sorted({result['samples'] for result in results.values()})}")
    print(*flags or ["No client was flagged."], "", sep="\n")


def _cells(by_draw):
    errors = np.array(by_draw)
    return [f"{value:.1%}" for value in (errors.mean(), fmean(errors[:, 0]), errors.max())]
