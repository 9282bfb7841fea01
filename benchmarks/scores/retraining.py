"""The accuracy of every coalition, from running FedAvg among its members alone.

A client draws the same batches whichever coalition it is in, so it trains all its coalitions'
models in one vectorised pass. That is over twice as quick as one at a time, and a test holds it to
the product's own training.
"""

import torch
from torch.func import functional_call, vmap
from torch.nn import functional

from fedgant.client.training.loop import batches
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.learning_task import SINGLE_LABEL
from fedgant.common.metrics import ACCURACY
from fedgant.common.seeds import derive_seed
from fedgant.common.tensors import state_dicts
from fedgant.server.aggregation.aggregators import fedavg
from fedgant.server.aggregation.server_optimizer import ServerSgd

TRAINING = TrainingSettings()


def client_name(index):
    return f"client-{index}"


def retrain(classifier, data, trains, rounds, seed):
    """The final model of each non-empty coalition, keyed by its bit mask."""
    start = state_dicts.snapshot(classifier.model)
    models = dict.fromkeys(range(1, 1 << len(data)), start)
    for number in range(1, rounds + 1):
        diffs = {coalition: {} for coalition in models}
        for k, images in enumerate(data):
            joined = [coalition for coalition in models if coalition >> k & 1]
            local = [models[coalition] for coalition in joined]
            if trains[k]:
                own = derive_seed(derive_seed(seed, "client", client_name(k)), "round", number)
                # In round 1, every coalition starts from the same model.
                copies = len(local) if number == 1 else 1
                local = _train_together(classifier, local[::copies], images, own) * copies
            for coalition, model in zip(joined, local, strict=True):
                diffs[coalition][k] = state_dicts.subtract(model, models[coalition])
        for coalition, sent in diffs.items():
            weights = [len(data[k]) / sum(len(data[other]) for other in sent) for k in sent]
            models[coalition] = averaged(models[coalition], sent.values(), weights)
    return models


def _train_together(classifier, models, images, seed):
    stacked = {key: torch.stack([m[key] for m in models]).requires_grad_() for key in models[0]}
    optimizer = torch.optim.SGD(stacked.values(), TRAINING.lr, TRAINING.momentum, fused=True)
    random = torch.Generator().manual_seed(derive_seed(seed, "batches"))
    pixels = (images.x / 255 - classifier.mean) / classifier.std
    forward = vmap(lambda weights, x: functional_call(classifier.model, weights, x), (0, None))
    for _ in range(TRAINING.epochs):
        order = torch.randperm(len(images), generator=random)
        for batch in (order[part] for part in batches(len(images), TRAINING.batch_size)):
            logits = forward(stacked, pixels[batch]).flatten(0, 1)
            loss = functional.cross_entropy(logits, images.y[batch].repeat(len(models)))
            optimizer.zero_grad()
            (loss * len(models)).backward()
            optimizer.step()
    return [{key: value[i].detach() for key, value in stacked.items()} for i in range(len(models))]


def averaged(model, diffs, weights):
    """The product's FedAvg, for a model with no buffers."""
    return ServerSgd().apply(model, fedavg(model, diffs, weights, set(model)))


def accuracy(logits, labels):
    return ACCURACY.statistic(SINGLE_LABEL, logits, labels).value
