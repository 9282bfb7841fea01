"""What would leave a site's machine."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from rich.filesize import decimal

from fedgant.cli.check.site import Site
from fedgant.cli.output.terminal import say
from fedgant.client import consent
from fedgant.client.disclosure import Disclosure
from fedgant.client.options import DEFAULT_MAX_EPSILON
from fedgant.common.data.images import Images
from fedgant.common.data.pixels import as_picture
from fedgant.common.files import for_owner_alone
from fedgant.common.masking.fixed_point import FixedPoint
from fedgant.common.tensors.compression import compress
from fedgant.common.tensors.sparse import sparse_diff
from fedgant.common.tensors.state_dicts import (
    form_of,
    parameter_names,
    stream,
    subtract,
    weights_of,
    without,
)
from fedgant.server.startup.preparation import Preparation


def show_what_leaves(
    site: Site, preparation: Preparation, metric: str, save_to: Path | None
) -> None:
    most = consent.choose_evidence(preparation.plan, replace(site.options, share_samples=True))
    plan = preparation.plan.narrowed(most)
    if site.samples:
        plan = plan.model_copy(update={"samples_per_client": len(site.samples)})
    say(f"In a run, the coordinator would get from {site.name}:", "bold")
    for line in Disclosure(plan, site.options, len(site.images), metric=metric).lines():
        say(line)
    if site.spent:
        say(f"With this run, the data would have spent {site.spent}.")
    say(f"Each round's model changes come to {decimal(_diff_bytes(preparation))}.")
    if plan.epsilon and plan.epsilon > DEFAULT_MAX_EPSILON and not plan.has_public_shards:
        say(f"To allow the summary, join with --max-epsilon {plan.epsilon}.")
    if most and not plan.has_public_shards:
        epsilon = preparation.plan.epsilon
        say(
            "That is the most that it could send, since this run lets each client choose. Without "
            "--share-samples, one noisy summary takes the place of its images and class counts, "
            f"if --max-epsilon (by default {DEFAULT_MAX_EPSILON:g}) is {epsilon} or more. With "
            "--max-epsilon 0 it sends none of those, and is still scored."
            + " Retraining reveals its class counts all the same."
            * bool(plan.retraining_folds)
        )
    sends_models = plan.retraining_folds or consent.has_unmasked_audition(plan)
    if sends_models and not plan.has_public_shards:
        say("To allow the models to be sent, join with --share-models.")
    if plan.retraining_folds == 1 and not plan.holdout and site.options.validation is None:
        say("With scoring.folds: 1, it cannot join without --validation.", "yellow")
    if (samples := site.samples) is None:
        if save_to:
            say(f"No image is sent, so there are none to save in {save_to}.")
        return
    if not plan.has_public_shards:
        _name_samples(samples, site, plan.seed)
        listed = site.options.shareable
        say(f"To allow that, join with {f'--shareable {listed}' if listed else '--share-samples'}.")
    if save_to:
        _save(samples, plan.images.classes, save_to)
        say(f"The shared images are in {save_to}, exactly as they would be sent.")
    else:
        say("To see the shared images, add --save-samples DIR.")


def _diff_bytes(preparation: Preparation) -> int:
    model, level = preparation.classifier.model, preparation.plan.compression.diffs
    state = weights_of(model)
    diff = without(subtract(state, state), preparation.frozen | preparation.local)
    parameters = parameter_names(model)
    if preparation.plan.privacy.secure_aggregation:
        form = FixedPoint(diff, parameters).form
        return sum(tensor.nbytes for tensor in form.values())
    if level == "sparse":
        # Its size is set beforehand, so noise comes to about as much as a real diff.
        noise = {name: torch.randn(t.shape).to(t.dtype) for name, t in form_of(diff).items()}
        sent, _ = sparse_diff(noise, {}, parameters)
    else:
        sent = compress(diff, parameters, level)
    return sum(memoryview(piece).nbytes for piece in stream(sent))


def _name_samples(samples: Images, site: Site, seed: int) -> None:
    shared = {image.tobytes() for image in samples.x.numpy()}
    rows = site.places[[image.tobytes() in shared for image in site.images.x.numpy()]].tolist()
    copies = ", copies included" if len(rows) > len(samples) else ""
    say(f"Under the name {site.name!r} and seed {seed}, the shared images are these{copies}:")
    if site.files:
        for row in rows:
            say(f"  {site.files[row]}")
    else:
        say(f"  numbers {', '.join(map(str, rows))}, counting from 0")


def _save(samples: Images, classes: Sequence[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, (pixels, label) in enumerate(zip(samples.x.numpy(), samples.y, strict=True), 1):
        stem = re.sub(r"\W+", "-", classes[label])[:40]
        with open(folder / f"{number:03}-{stem}.png", "wb", opener=for_owner_alone) as file:
            as_picture(pixels).save(file, "png")
