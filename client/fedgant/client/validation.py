"""Checks on what a coordinator sends, which may be anything. consent.py says what it may ask."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from torch import nn

from fedgant.common.config.data import MAX_CLASSES, is_image_shape
from fedgant.common.config.settings import MAX_CLASS_WEIGHT, MAX_ROUNDS
from fedgant.common.config.user_code import is_factory
from fedgant.common.documents.evaluation import Evaluation
from fedgant.common.documents.status import Contribution
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.limits import MAX_CLIENTS, MAX_EPOCHS
from fedgant.common.masking.rules import STAGES
from fedgant.common.names import is_name
from fedgant.common.plan import Plan
from fedgant.common.privacy.budget import Budget
from fedgant.common.tensors.compression import expand
from fedgant.common.tensors.layout import Layout, UnusableError
from fedgant.common.tensors.state_dicts import Tensors, first_non_finite
from fedgant.proto import coordinator_pb2 as pb


class InvalidResponseError(FedgantError):
    """The coordinator sent something that this client refuses."""

    def __init__(self, subject: str, problem: str) -> None:
        super().__init__(
            f"This client refuses the coordinator's {subject}: {problem}. Check that both run the "
            "same version of fedgant, and tell the run's operator."
        )


class _Scoring(BaseModel):
    currency: str | None = None


class _Settings(BaseModel):
    scoring: _Scoring = _Scoring()


class _Report(BaseModel):
    settings: _Settings = _Settings()
    clients: list[dict[str, Any]]
    notes: list[str]
    evaluation: Evaluation | None = None


def read_plan(text: str) -> Plan:
    try:
        plan = Plan.model_validate_json(text)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise InvalidResponseError(
            "settings", f"it does not understand {key or 'them':.100}"
        ) from None
    images, sharding = plan.images, plan.sharding
    channels = images.shape[0]
    is_sound = {
        "run_id": is_name(plan.run_id),
        "federation.rounds": 1 <= plan.rounds <= MAX_ROUNDS,
        "data.classes": 2 <= len(images.classes) <= MAX_CLASSES,
        "data.shape": is_image_shape(images.shape),
        "data.mean": len(images.mean) in (1, channels),
        "data.std": len(images.std) in (1, channels) and all(std > 0 for std in images.std),
        "data.limit": not sharding or sharding.limit is None or sharding.limit > 0,
        "federation.clients": not sharding or 1 <= sharding.shards <= MAX_CLIENTS,
        "scoring.samples_per_client": plan.samples_per_client > 0,
        "privacy.epsilon": not plan.privacy.epsilon or _can_be_private(plan),
        "privacy.secure_aggregation": not plan.privacy.secure_aggregation or _can_be_masked(plan),
    }
    if wrong := [key for key in is_sound if not is_sound[key]]:
        raise InvalidResponseError("settings", f"{wrong[0]} is outside what any config can hold")
    return plan


def _can_be_private(plan: Plan) -> bool:
    """Whether the budget covers all that this plan would have a client do."""
    carries = (
        plan.training.local_layers or plan.training.scaffold or plan.compression.diffs == "sparse"
    )
    if plan.retraining_folds and (plan.images.is_multi_label or not plan.fold_models):
        return False
    is_bounded = plan.training.epochs <= MAX_EPOCHS and plan.evidence != "samples"
    return is_bounded and not carries and Budget.of(plan).leaves_room_to_train


def _can_be_masked(plan: Plan) -> bool:
    """Whether a diff would follow from nothing but a client's images and what all members sign."""
    training = plan.training
    return not (training.local_layers or training.scaffold or plan.compression.diffs != "none")


def check_seat(seat: pb.JoinResponse, asked_for: str | None) -> None:
    if not is_name(seat.name) or asked_for not in (None, seat.name):
        raise InvalidResponseError("answer", f"it names this client {seat.name!r:.100}")


def read_frozen(names: Sequence[str], model: nn.Module) -> frozenset[str]:
    frozen = frozenset(names)
    if unknown := sorted(frozen - model.state_dict().keys()):
        raise InputError(
            f"The model built here is not the coordinator's: it lacks {unknown[0]!r:.100}. Check "
            "--model."
        )
    return frozen


def check_task(
    task: pb.Task, plan: Plan, is_late: bool, evaluates: bool = False, rounds: int = 0
) -> None:
    """Refuses a task outside the plan, so that the client sends no more than it told its user.

    `rounds` is their number as amended. A coalition always has the plan's.
    """
    if task.kind == pb.Task.AUDITION and (plan.evidence == "none" or task.round):
        raise InvalidResponseError("task", "it asks for an audition that the run does not have")
    if task.kind == pb.Task.AUDITION and is_late:
        raise InvalidResponseError("task", "it asks for an audition, and said that they were over")
    is_bundle = task.kind in (pb.Task.RETRAIN, pb.Task.TEST)
    if (is_bundle or task.kind == pb.Task.SOLO) and task.fold >= plan.retraining_folds:
        raise InvalidResponseError("task", "it asks for retraining that the run does not have")
    if task.kind == pb.Task.RETRAIN and plan.privacy.epsilon:
        raise InvalidResponseError("task", "it asks for training that the privacy budget lacks")
    if is_bundle and not (task.bundle and 0 < len(task.slots) == len({*task.slots})):
        raise InvalidResponseError("task", "it names no proper bundle of models")
    has_round = task.kind in (pb.Task.TRAIN, pb.Task.EVALUATE, pb.Task.RETRAIN)
    most = plan.rounds if is_bundle else rounds or plan.rounds
    if has_round and not 1 <= task.round <= most:
        raise InvalidResponseError("task", f"it asks for round {task.round} of {most}")
    is_masked = plan.privacy.secure_aggregation and task.kind == pb.Task.TRAIN
    if is_masked and task.masking_stage not in STAGES:
        raise InvalidResponseError("task", "it asks for a diff without masks")
    if task.corrected and not (plan.training.scaffold and task.kind == pb.Task.TRAIN):
        raise InvalidResponseError("task", "it has a correction that the run does not have")
    if task.kind == pb.Task.COUNT and (is_late or not plan.needs_class_counts):
        raise InvalidResponseError("task", "it asks for class counts that the run does not need")
    if task.kind == pb.Task.EVALUATE and not evaluates:
        raise InvalidResponseError("task", "it asks for a test, and no images are held out")
    is_noisy_test = task.kind == pb.Task.TEST and bool(plan.privacy.epsilon)
    if may_train(task, plan) or is_noisy_test:
        weights, has_them = task.class_weights, plan.balances_classes or is_noisy_test
        is_sound = all(0.5 / MAX_CLASS_WEIGHT <= weight <= MAX_CLASS_WEIGHT for weight in weights)
        if not is_sound or len(weights) != len(plan.images.classes) * has_them:
            raise InvalidResponseError("task", "its class weights do not fit the run's settings")


def may_train(task: pb.Task, plan: Plan) -> bool:
    """Such a task has the class weights. Local layers may be fitted to any model in use."""
    if task.kind in (pb.Task.EVALUATE, pb.Task.TEST, pb.Task.COLLECT):
        return bool(plan.training.local_layers)
    return task.kind in (pb.Task.AUDITION, pb.Task.TRAIN, pb.Task.SOLO, pb.Task.RETRAIN)


def read_model(file: Path, layout: Layout, plan: Plan) -> Tensors:
    """Reads a pulled model, and refuses it unless it fits the layout and its values are finite."""
    try:
        model = expand(layout.read(file))
    except UnusableError as problem:
        if is_factory(plan.model):
            raise InputError(
                f"The model built here is not the coordinator's: {problem}. Check --model."
            ) from None
        raise InvalidResponseError("model", str(problem)) from None
    if name := first_non_finite(model):
        raise InvalidResponseError("model", f"{name} holds NaN or infinity")
    return model


@dataclass(frozen=True)
class ReportParts:
    """What a client reads of a report."""

    entries: dict[str, dict[str, Any]]
    currency: str | None
    notes: list[str]
    evaluation: Evaluation | None

    def entry_of(self, name: str) -> Contribution:
        entry = self.entries.get(name, {"name": name})
        try:
            return Contribution.model_validate({k: v for k, v in entry.items() if v is not None})
        except ValidationError:
            raise InvalidResponseError("report", "it is not a report") from None


def read_report(content: bytes) -> ReportParts:
    try:
        report = _Report.model_validate_json(content)
    except ValidationError:
        raise InvalidResponseError("report", "it is not a report") from None
    entries = {e["name"]: e for e in reversed(report.clients) if isinstance(e.get("name"), str)}
    return ReportParts(entries, report.settings.scoring.currency, report.notes, report.evaluation)
