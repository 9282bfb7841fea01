"""What a run would take from this client, and whether its command line allows that."""

from collections.abc import Iterator

from fedgant.client.options import DEFAULT_MAX_EPSILON, ClientOptions
from fedgant.common.config.settings import AREAS
from fedgant.common.config.user_code import ModelSource, is_factory, model_name
from fedgant.common.errors import InputError
from fedgant.common.evaluation.fold_reports import blocks_for
from fedgant.common.plan import Choice, Plan
from fedgant.common.privacy.budget import Budget
from fedgant.common.privacy.gaussian import DELTA
from fedgant.common.privacy.noisy_counts import EDGES
from fedgant.common.text import counted, listed

_UNSENT = "Nothing has been sent but this refusal."


class TermsRefusedError(InputError):
    """This client's command line does not allow one of the run's settings."""

    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message)
        self.setting = setting


def choose_evidence(plan: Plan, options: ClientOptions) -> Choice | None:
    """The most that this client allows, if the run leaves the evidence to each."""
    if plan.evidence != "any":
        return None
    if not plan.privacy.epsilon and (options.allows_samples or _holds_public_images(plan, options)):
        most = options.max_samples or plan.samples_per_client
        return Choice(evidence="samples", max_samples=min(most, plan.samples_per_client))
    return Choice(evidence="none" if _refuses_epsilon(plan, options) else "private")


def _holds_public_images(plan: Plan, options: ClientOptions) -> bool:
    return plan.has_public_shards and options.data is None and options.max_epsilon is None


def _max_epsilon(options: ClientOptions) -> float:
    return DEFAULT_MAX_EPSILON if options.max_epsilon is None else options.max_epsilon


def _refuses_epsilon(plan: Plan, options: ClientOptions) -> bool:
    return plan.epsilon is not None and plan.epsilon > _max_epsilon(options)


def check_sharing(
    plan: Plan, options: ClientOptions, images_held: int | None, is_late: bool = False
) -> None:
    """Raises if the run asks for more evidence than this client allows.

    `images_held` is None for a shard that is not leased yet. A client that `is_late` for the
    auditions sends no samples, but its count still comes from a summary.
    """
    if _holds_public_images(plan, options):
        return
    if _refuses_epsilon(plan, options):
        raise TermsRefusedError(
            f"This run asks for a summary of this client's images at epsilon {plan.epsilon:g}, and "
            f"the most that it allows is {_max_epsilon(options):g}. {_UNSENT} Add "
            f"--max-epsilon {plan.epsilon} to allow it, or ask the coordinator to lower "
            "scoring.epsilon.",
            "scoring.epsilon",
        )
    if plan.evidence != "samples" or is_late:
        return
    if not options.allows_samples:
        raise TermsRefusedError(
            f"To score its clients, this run would send the coordinator "
            f"{_sample_batch(plan, images_held)}. {_UNSENT} Add --share-samples to "
            "allow it, or --shareable PATH to allow only some images. Or "
            "ask the coordinator for scoring.evidence: private, or any.",
            "scoring.evidence",
        )
    asked = plan.sample_batch_size(images_held) if images_held else plan.samples_per_client
    if options.max_samples and asked > options.max_samples:
        raise TermsRefusedError(
            f"This run would send the coordinator {_sample_batch(plan, images_held)}, and "
            f"--max-samples is {options.max_samples}. {_UNSENT} Raise it, or ask the "
            "coordinator to lower scoring.samples_per_client.",
            "scoring.samples_per_client",
        )


def check_retraining(plan: Plan, metric: str, options: ClientOptions) -> None:
    """Raises if the run is scored by retraining, and this client cannot take part in that."""
    if not plan.retraining_folds:
        return
    if not (options.share_models or (plan.has_public_shards and options.data is None)):
        raise TermsRefusedError(
            "To measure the shares, this run would send the other members models trained on this "
            f"client's data alone, and {_counts_go(plan)} its counts of right answers by class. "
            f"{_UNSENT} Add --share-models to allow it, or ask the coordinator for "
            "scoring.method: votes. `fedgant check` lists all that would be sent.",
            "scoring.method",
        )
    check_metric(metric, options, "the images that each client tests")
    if plan.retraining_folds == 1 and not plan.holdout and options.validation is None:
        fix = "Add --validation PATH, or ask" if options.data is not None else "Ask"
        raise TermsRefusedError(
            "With scoring.folds: 1, this run measures the shares on held-out images, and this "
            f"client has none. {_UNSENT} {fix} the coordinator for evaluation.holdout: 0.2, or "
            "for scoring.folds: 3.",
            "scoring.folds",
        )


def _counts_go(plan: Plan) -> str:
    return "publish" if plan.privacy.show_class_counts else "send the coordinator"


def check_privacy(plan: Plan, options: ClientOptions) -> None:
    """Raises unless the run is as private as this client requires, and can be kept so."""
    required, epsilon = options.require_epsilon, plan.privacy.epsilon
    if not epsilon:
        if required or options.max_total_epsilon:
            raise TermsRefusedError(
                f"This run is not differentially private, and this client requires that. {_UNSENT} "
                "Ask the coordinator for privacy.epsilon: "
                f"{required or options.max_total_epsilon:g}.",
                "privacy.epsilon",
            )
        return
    budget = Budget.of(plan)
    if required and round(budget.usual_epsilon, 9) > required:
        raise TermsRefusedError(
            f"This run's epsilon is {budget.usual_epsilon:.4g} at a delta of "
            f"{budget.usual_delta:g}, and --require-epsilon is {required:g}. {_UNSENT} Ask the "
            f"coordinator for privacy.epsilon: {required:g}, with a privacy.delta of {DELTA:g}.",
            "privacy.epsilon",
        )
    if options.training_step:
        raise TermsRefusedError(
            "A private run takes each image's gradient alone, and a training step computes a loss "
            f"of its own for a batch. {_UNSENT} Leave out training_step.",
            "privacy.epsilon",
        )


def check_secure_aggregation(plan: Plan, options: ClientOptions, is_late: bool = False) -> None:
    """Raises unless the run masks as this client requires, and takes nothing unmasked unasked."""
    if not plan.privacy.secure_aggregation:
        if options.require_secure_aggregation or options.peers:
            flag = "--peers" if options.peers else "--require-secure-aggregation"
            raise TermsRefusedError(
                f"In this run the coordinator would read each diff, and {flag} rules that out. "
                f"{_UNSENT} Ask the coordinator for privacy.secure_aggregation: true.",
                "privacy.secure_aggregation",
            )
        return
    is_allowed = options.share_models or (plan.has_public_shards and options.data is None)
    if has_unmasked_audition(plan) and not (is_allowed or is_late):
        raise TermsRefusedError(
            "This run masks the rounds' diffs, but to score its clients it would send the "
            f"coordinator a model trained on this client's data alone, unmasked. {_UNSENT} Add "
            "--share-models to allow it, or ask the coordinator for privacy.epsilon or for "
            "scoring.evidence: none.",
            "scoring.evidence",
        )


def has_unmasked_audition(plan: Plan) -> bool:
    """Whether an audition would undo what secure aggregation promises, and so needs consent."""
    return plan.privacy.secure_aggregation and plan.evidence != "none" and not plan.privacy.epsilon


def check_training_step(plan: Plan, options: ClientOptions) -> None:
    if plan.training.class_weights and options.training_step:
        raise TermsRefusedError(
            "This run's terms weigh the classes in the loss, and a training step computes a loss "
            f"of its own. {_UNSENT} Leave out training_step, or ask the coordinator for a run "
            "without training.class_weights.",
            "training.class_weights",
        )


def shares_scores(plan: Plan, options: ClientOptions) -> bool:
    """Whether the held-out images' counts by score may leave."""
    return plan.share_scores and not options.withhold_scores


def check_metric(
    metric: str, options: ClientOptions, tested: str = "each client's held-out images"
) -> None:
    if metric in AREAS and options.withhold_scores:
        raise TermsRefusedError(
            f"This run is judged by a pooled {metric}, which needs the counts by score of "
            f"{tested}. {_UNSENT} Leave out --withhold-scores, or ask the "
            "coordinator for another evaluation.metric.",
            "evaluation.metric",
        )


def permitted_model(plan: Plan, options: ClientOptions) -> ModelSource:
    """Chooses the model to build. A client imports only code that its own command line names."""
    if is_factory(plan.model):
        if options.model is None or not is_factory(model_name(options.model)):
            raise TermsRefusedError(
                f"This run uses its own model, {plan.model!r}, and a client never imports code "
                "that the coordinator names. Get the module, check it, and name it with "
                "--model MODULE:FUNCTION.",
                "model",
            )
        return options.model
    if options.model not in (None, plan.model):
        raise TermsRefusedError(
            f"This run uses the built-in model {plan.model}. Leave out --model.", "model"
        )
    return plan.model


def disclosure(
    plan: Plan,
    options: ClientOptions,
    images_held: int | None,
    is_late: bool = False,
    metric: str = "",
) -> list[str]:
    """All that would leave this client, and who sees it."""
    if plan.privacy.epsilon:
        return _private_disclosure(plan, options, is_late)
    count = (
        "a noisy count of its images"
        if plan.epsilon and options.data is not None
        else "how many images it holds"
    )
    how = "over TLS" if options.coordinator.invite else "unencrypted"
    lines = [
        f"The coordinator at {options.coordinator.address} will get, {how}:",
        f"  - this client's name, {count}, and a hash of them",
        "  - its model changes, training loss and accuracy, in each round",
        *_sent_for_masking(plan),
    ]
    if plan.training.local_layers:
        lines.append(f"    (but never its local layers: {listed(plan.training.local_layers, 10)})")
    seen = "image count"
    if is_testing := plan.holdout or options.validation is not None:
        lines += [
            "  - how each model does on its held-out images: the loss, counts of images and",
            "    patients by class and answer, and the images' classes in order of score",
        ]
        if shares_scores(plan, options):
            lines += [
                "  - for a pooled AUROC, their counts by score. These are fine enough to show",
                "    single scores with their classes, though not whose they are",
                "    (--withhold-scores keeps them here)",
            ]
    if plan.retraining_folds:
        lines += _sent_for_retraining(plan, metric)
    if is_late and plan.evidence != "none":
        loss = "`gant` score" if plan.retraining_folds else "score and no payout"
        lines.append(
            "Round 1 has started, so no audition, image or summary is sent. A client that has not "
            f"auditioned already gets no {loss}."
        )
    elif plan.evidence == "none" and plan.balances_classes and not is_late:
        seen = "class counts"
        lines.append("  - its count of images in each class, for the class weights")
    elif plan.evidence == "samples":
        seen = "patient and class counts, scores"
        lines += [
            "  - its count of images in each class, and a model trained on its data alone",
            f"  - {_sample_batch(plan, images_held)}, and how many patients they show, if known",
        ]
    elif plan.evidence == "any":
        seen = "image count, scores"
        basis = (
            ", so this client gets no `gant` score. Its share does not need them."
            if plan.retraining_folds
            else ", and no class count. This client is scored on what the others send, which may "
            "not show its kinds of images."
        )
        lines += ["  - a model trained on its data alone", f"No image or summary is sent{basis}"]
    elif plan.epsilon:
        seen = "noisy class counts, scores"
        lines += [
            "  - a model trained on its data alone",
            f"  - one noisy summary of its images and class counts (epsilon {plan.epsilon:g}, "
            f"delta {DELTA:g})",
            "No image is sent. Epsilon covers the noisy figures, and nothing else above.",
        ]
    lines += _seen_under_masks(plan, options, is_late)
    if plan.privacy.show_class_counts:
        figures = "" if plan.privacy.secure_aggregation else ", losses and accuracies"
        lines.append(f"The others can see its name, {seen}{figures}, and the joint model.")
    else:
        lines.append("The others can see its name, image count and scores, and the joint model.")
        lines.append(_hidden_counts(plan, bool(is_testing)))
    if plan.training.scaffold:
        lines.append(
            "With SCAFFOLD they get a second average of the clients' changes. From the two, a "
            "client can work out the changes of each other one in a run of three."
        )
    if is_testing and plan.privacy.show_class_counts:
        lines.append(
            "They can also see each model's figures on its held-out images, with the exact counts "
            "of images and patients."
        )
    if plan.retraining_folds:
        lines += _seen_of_retraining(plan)
    if plan.epsilon and plan.holdout and options.validation is None and plan.retraining_folds < 2:
        lines.append(
            f"It holds out about {plan.holdout:.0%} of each class, so those counts nearly give its "
            "true class counts, in spite of the noise."
        )
    return lines


def _private_disclosure(plan: Plan, options: ClientOptions, is_late: bool) -> list[str]:
    how = "over TLS" if options.coordinator.invite else "unencrypted"
    count = "the size of its shard" if options.data is None else "a noisy count of its images"
    lines = [
        f"The coordinator at {options.coordinator.address} will get, {how}:",
        f"  - this client's name, and {count}",
        "  - its noisy model changes, in each round",
        *_sent_for_masking(plan),
    ]
    if plan.evidence != "none" and not is_late:
        lines.append("  - a noisy model trained on its data alone")
    if plan.epsilon and not is_late:
        lines.append("  - one noisy summary of its images and class counts")
    elif plan.evidence == "none" and plan.needs_class_counts and not is_late:
        lines.append("  - a noisy count of its images in each class, to weigh the classes by")
    is_testing = bool(plan.holdout) or options.validation is not None
    seen = ["its tests"] * (plan.privacy.show_class_counts and bool(is_testing or plan.fold_models))
    seen += ["the models trained on its data alone"] * bool(plan.retraining_folds)
    return [
        *lines,
        *(_noisy_tests(plan, options, is_late) if is_testing else ()),
        *(_noisy_retraining(plan) if plan.retraining_folds else ()),
        f"All of that together is differentially private for each image, at epsilon "
        f"{plan.privacy.epsilon:g} and delta {plan.privacy.delta:g}. No image, loss or hash is "
        "sent.",
        *_seen_under_masks(plan, options, is_late),
        "The others can see its name, noisy counts, scores and noise level, and the joint model.",
        *([f"They also get {listed(seen)}, which are noisy too."] if seen else ()),
        *[_hidden_counts(plan, is_testing)] * (not plan.privacy.show_class_counts),
    ]


def _noisy_tests(plan: Plan, options: ClientOptions, is_late: bool) -> Iterator[str]:
    models = ["its own model"] * (plan.evidence != "none" and not is_late)
    models += ["each round's model"] * plan.tests_rounds
    yield "  - noisy counts of its held-out images, by class and by right or wrong answer, and of"
    yield f"    their patients, for {listed([*models, 'the final model'])}"
    is_binary = len(plan.images.classes) == 2 and not plan.images.is_multi_label
    if is_binary and shares_scores(plan, options):
        yield f"  - for an AUROC, their noisy counts in {len(EDGES) + 1} fixed ranges of score"


def _noisy_retraining(plan: Plan) -> Iterator[str]:
    tested = "held-out images" if plan.retraining_folds == 1 else "images"
    own = counted(plan.retraining_folds, "noisy model")
    yield f"  - for retraining, {own} trained on its data alone, and noisy counts of right"
    yield f"    answers on its {tested}, for up to {plan.fold_models:,} models in each fold"


def _hidden_counts(plan: Plan, is_testing: bool) -> str:
    pooled = ["the final model's figures on all held-out images together"] if is_testing else []
    pooled += ["class weights that are rounded to powers of two"] * plan.needs_class_counts
    totals = f" Among three or more members, they get {listed(pooled)}." if pooled else ""
    return (
        "They are not told its class counts, or any figure on its images, as long as the "
        f"coordinator keeps to the terms.{totals} The models that they get can still hint at its "
        "mix of classes."
    )


def _sent_for_masking(plan: Plan) -> list[str]:
    lines = [
        "    (masked, so that it can read only their sum with two or more other clients')",
        "  - for those masks, public keys, signatures and shares of random secrets",
    ]
    return lines if plan.privacy.secure_aggregation else []


def _seen_under_masks(plan: Plan, options: ClientOptions, is_late: bool) -> Iterator[str]:
    if not plan.privacy.secure_aggregation:
        return
    if plan.retraining_folds or (plan.evidence != "none" and not is_late):
        yield "Only the rounds are masked. The coordinator can read each model trained alone."
    if plan.retraining_folds and not plan.privacy.epsilon:
        yield "It can also read each change for retraining, which shows as much as a round's would."
    if options.peers:
        yield f"This client masks only with the members in {options.peers}."
    else:
        yield "Without --peers, a coordinator that invents the other clients can remove the masks."


def other_choices(plan: Plan, choice: Choice) -> str:
    """How this client could send more or less. `plan` is the run's."""
    flags = {
        "samples": "--share-samples",
        "private": f"--max-epsilon {plan.epsilon}",
        "none": "--max-epsilon 0",
    }
    if plan.privacy.epsilon:
        del flags["samples"]
    words = {"samples": "samples", "private": "a private summary", "none": "neither"}
    ways = [f"{words[kind]} with {flags[kind]}" for kind in flags if kind != choice.evidence]
    aside = ", in place of --share-samples" if choice.evidence == "samples" else ""
    return (
        f"This run lets each client choose, and this one sends {choice}. It would send "
        f"{', or '.join(ways)}{aside}. The choice is fixed once it has joined."
    )


def _sent_for_retraining(plan: Plan, metric: str) -> list[str]:
    tested = "held-out images" if plan.retraining_folds == 1 else "images"
    lines = [
        f"  - for retraining, {counted(plan.retraining_folds, 'model')} trained on its data alone, "
        "and its model changes",
        "    in each round of each group of members that it is in",
        f"  - how many of its {tested} of each class each of the run's models gets right,",
        f"    in {blocks_for(len(plan.images.classes))} blocks of images for each fold",
    ]
    if metric in AREAS:
        lines.append(f"  - for a pooled {metric}, those images' counts by class and score")
    return lines


def _seen_of_retraining(plan: Plan) -> list[str]:
    whose = "held-out images' " * (plan.retraining_folds == 1)
    models = (
        "Every member is sent the models trained on its data alone, and mixtures from which its "
        "changes in a round can be worked out. They come without names, but a member can often "
        "guess those. Such a model can reveal whether an image was trained on, and something of "
        "how it looks."
    )
    if not plan.privacy.show_class_counts:
        return [f"{models} It also shows roughly which classes it was trained on most."]
    return [
        models,
        "Its counts for retraining are published to all members, under its name, with the result. "
        f"So they learn its {whose}exact class counts"
        f"{', in spite of the noise in its summary' if plan.epsilon and not whose else ''}.",
    ]


def _sample_batch(plan: Plan, images_held: int | None) -> str:
    count = plan.sample_batch_size(images_held) if images_held else None
    return f"{count or f'up to {plan.samples_per_client}'} of this client's images, with labels"
