"""What a run would take from this client, and whether its command line allows that."""

from fedgant.client.options import DEFAULT_MAX_EPSILON, ClientOptions
from fedgant.common.config.settings import AREAS
from fedgant.common.config.user_code import ModelSource, is_factory, model_name
from fedgant.common.errors import InputError
from fedgant.common.plan import Choice, Plan
from fedgant.common.privacy.budget import Budget
from fedgant.common.privacy.gaussian import DELTA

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
            f"{sample_batch(plan, images_held)}. {_UNSENT} Add --share-samples to "
            "allow it, or --shareable PATH to allow only some images. Or "
            "ask the coordinator for scoring.evidence: private, or any.",
            "scoring.evidence",
        )
    asked = plan.sample_batch_size(images_held) if images_held else plan.samples_per_client
    if options.max_samples and asked > options.max_samples:
        raise TermsRefusedError(
            f"This run would send the coordinator {sample_batch(plan, images_held)}, and "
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


def check_rounds(rounds: int, options: ClientOptions) -> None:
    if options.max_rounds and rounds > options.max_rounds:
        raise TermsRefusedError(
            f"This run has {rounds:,} rounds, and --max-rounds is {options.max_rounds:,}. "
            f"{_UNSENT} Raise it, or ask the coordinator to lower federation.rounds.",
            "federation.rounds",
        )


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


def sample_batch(plan: Plan, images_held: int | None) -> str:
    count = plan.sample_batch_size(images_held) if images_held else None
    return f"{count or f'up to {plan.samples_per_client}'} of this client's images, with labels"
