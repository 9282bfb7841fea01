"""What a run would take from this client, and whether its command line allows that."""

from fedgant.client.options import ClientOptions
from fedgant.common.errors import InputError
from fedgant.common.model_names import is_factory
from fedgant.common.plan import Plan


def check_sharing(plan: Plan, options: ClientOptions, images_held: int | None) -> None:
    """`images_held` is None for a shard that is not leased yet."""
    is_public = plan.has_public_shards and not options.data
    if plan.evidence == "samples" and not is_public and not options.share_samples:
        raise InputError(
            f"To score its clients, this run would send the coordinator "
            f"{_sample_batch(plan, images_held)}. Nothing has been sent. Add --share-samples to "
            "allow it."
        )


def permitted_model(plan: Plan, options: ClientOptions) -> str:
    """A client imports only code that its own command line names."""
    if is_factory(plan.model):
        if not (options.model and is_factory(options.model)):
            raise InputError(
                f"This run uses its own model, {plan.model!r}, and a client never imports code "
                "that the coordinator names. Get the module, check it, and name it with "
                "--model MODULE:FUNCTION."
            )
        return options.model
    if options.model not in (None, plan.model):
        raise InputError(f"This run uses the built-in model {plan.model}. Leave out --model.")
    return plan.model


def disclosure(plan: Plan, options: ClientOptions, images_held: int | None) -> list[str]:
    lines = [
        f"The coordinator at {options.address} will get, unencrypted:",
        "  - this client's name, how many images it holds, and a hash of them",
        "  - its model changes, training loss and accuracy, in each round",
    ]
    if plan.evidence == "none":
        return [*lines, "The other clients will see its name and image count, and the joint model."]
    return [
        *lines,
        "  - its count of images in each class, and a model trained on its data alone",
        f"  - {_sample_batch(plan, images_held)}",
        "The other clients will see its name, class counts and scores, and the joint model.",
    ]


def _sample_batch(plan: Plan, images_held: int | None) -> str:
    count = plan.sample_batch_size(images_held) if images_held else None
    return f"{count or f'up to {plan.samples_per_client}'} of this client's images, with labels"
