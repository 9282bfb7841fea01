"""Checks each sample batch against the other clients' audition models.

The model of a client with unusual images does badly on the others' samples, as theirs do on its. If
its model does well on theirs, while theirs fail on its samples, it has not shared the data that it
trained on.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import torch

from fedgant.common.data.images import Images
from fedgant.common.models.classifier import Classifier
from fedgant.common.tensors.state_dicts import load_weights
from fedgant.server.scoring.inputs import ClientFiles, Show, tracked
from fedgant.server.scoring.measurements import BatchCheck

_NEIGHBOURS = 3
"""The clients compared on either side in name order, so that the cost is linear in the clients."""
_MIN_READINGS = 30
"""The fewest predictions that a check needs. Fewer can look wrong by bad luck."""


def check_sample_batches(
    classifier: Classifier, sent: Sequence[ClientFiles], show: Show
) -> dict[str, BatchCheck]:
    sharers = [(s, s.evidence) for s in sent if isinstance(s.evidence, Images)]
    if len(sharers) < 2:
        return {}
    by_others, of_others = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for place, (reader, own) in enumerate(tracked(sharers, "Sample batches checked", show)):
        # A reader is only asked about the classes that it holds, so guessing gets it this far.
        if (chance := 1 / len(own.y.unique())) == 1:
            continue
        load_weights(classifier.model, reader.audition_model())
        near = {(place + step) % len(sharers) for step in range(-_NEIGHBOURS, _NEIGHBOURS + 1)}
        for owner, batch in (sharers[other] for other in near - {place}):
            if (asked := torch.isin(batch.y, own.y)).any():
                # A whole batch's features are kept, and serve every reader.
                predict = classifier.predict
                logits = predict(batch.x)[asked] if classifier.cut else predict(batch.x[asked])
                is_right = classifier.task.is_right(logits, batch.y[asked])
                skills = ((is_right.double() - chance) / (1 - chance)).tolist()
                by_others[owner.name] += skills
                of_others[reader.name] += skills
    return {
        name: BatchCheck(read_by_others=fmean(by_others[name]), reads_others=fmean(of_others[name]))
        for name in (files.name for files in sent)
        if min(len(by_others[name]), len(of_others[name])) >= _MIN_READINGS
    }
