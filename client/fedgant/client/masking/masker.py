"""Taking a client through the stages of each masked round."""

import json
import mmap
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from safetensors.torch import load_file
from zlib_ng import zlib_ng

from fedgant.client.connection import Connection, Offer
from fedgant.client.masking.attempt import Attempt, UnsafeRequestError
from fedgant.client.masking.memory import Memory
from fedgant.client.masking.peers import site_key
from fedgant.client.state_folder import Outgoing, StateFolder
from fedgant.client.training.trainer import Trainer
from fedgant.client.validation import InvalidResponseError
from fedgant.common import logs
from fedgant.common.config.settings import FederationSettings
from fedgant.common.masking.fixed_point import Figures, FixedPoint
from fedgant.common.masking.roster import digest
from fedgant.common.masking.rules import fixed_quorum
from fedgant.common.tensors.state_dicts import (
    OnDemand,
    Tensors,
    form_of,
    form_of_diff,
    parameter_names,
    sha256_of,
    stream,
    weights_of,
    without,
)
from fedgant.common.text import listed
from fedgant.proto import coordinator_pb2 as pb

_logger = logs.get_logger(__name__)

_CHOSEN_BY_EACH = {"evidence", "epsilon", "samples_per_client"}
"""The keys of a plan that may differ between honest clients."""
_TAKEN = pb.Verdict.ACCEPTED, pb.Verdict.DUPLICATE


class _SittingOutError(Exception):
    """This client cannot go on with the round. The coordinator is told the code alone."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class Masker:
    def __init__(
        self,
        offer: Offer,
        name: str,
        samples: int,
        connection: Connection,
        folder: StateFolder,
        trainer: Trainer,
        peers: Mapping[str, bytes] | None,
    ) -> None:
        self._plan = offer.plan
        self._quorum = _quorum_in(offer.terms)
        self._terms = digest("terms", offer.terms)
        self._name = name
        self._samples = samples
        self._connection = connection
        self._folder = folder
        self._trainer = trainer
        self._peers = peers
        self._site_key = site_key(name)
        self._memory = Memory(folder.path, offer.plan.run_id, name)
        self._form = form_of(weights_of(trainer.model))
        diff = form_of_diff(without(self._form, trainer.frozen))
        self._fixed_point = FixedPoint(diff, parameter_names(trainer.model))
        self._checked: tuple[int, Outgoing, int] | None = None
        """A round, its diff that was found to fit, and the CRC-32, which is quicker than a hash."""
        _logger.info(f"By the terms, this client masks only for sums of {self._quorum} or more.")

    @property
    def needs_diff(self) -> bool:
        """Whether a stored diff has yet to be masked."""
        attempt = self._memory.kept.attempt
        return bool(attempt and not attempt.survivors)

    def check(self, task: pb.Task) -> None:
        if task.kind == pb.Task.AUDITION and self._memory.kept.last_round:
            raise UnsafeRequestError("task", "it asks for an unmasked audition after round 1 began")

    def forget_secrets(self) -> None:
        self._memory.forget_secrets()

    def begin(self, task: pb.Task, base: Tensors) -> None:
        """Notes what this client is about to train from. Call it in the model's turn.

        The hash is of the tensors themselves, with the frozen ones that an earlier pull brought.
        A coordinator that gave each client its own model could make all diffs but one zero
        (Pasquini, Francati and Ateniese, 2022).
        """
        held, kept = weights_of(self._trainer.model), self._memory.kept
        model = sha256_of(
            OnDemand(self._form, lambda n: (base if n in base else held)[n].to(held[n].dtype))
        )
        plan = self._plan.model_dump(mode="json", exclude_defaults=True, exclude=_CHOSEN_BY_EACH)
        settings = json.dumps(plan, sort_keys=True), self._terms, sorted(self._trainer.frozen)
        basis = digest("basis", task.round, model, *settings, [*task.class_weights])
        if task.round > kept.last_round:
            kept.attempt = Attempt(
                name=self._name, round=task.round, model=model, basis=basis, samples=self._samples
            )
            kept.last_round = task.round
            self._memory.save()
        elif not kept.attempt or kept.attempt.basis != basis:
            raise UnsafeRequestError("task", f"it asks for a second diff of round {task.round}")

    def carry_out(
        self,
        task: pb.Task,
        get_diff: Callable[[], Outgoing],
        send: Callable[[Outgoing, Callable[[], Outgoing]], None],
    ) -> None:
        """`get_diff` finds the plain diff, or trains. `send` gets the masked, and its maker."""
        try:
            if task.masking_stage == "keys":
                self._send_keys(task, get_diff)
            elif task.masking_stage == "diff":
                send(self._mask(task, get_diff), lambda: self._mask(task, get_diff))
            else:
                self._answer(task)
        except _SittingOutError as reason:
            _logger.warning(f"Round {task.round}: this client sits it out, because {reason}.")
            self._connection.submit_masking(task, pb.MaskingAnswer(sits_out=reason.code))
        except UnsafeRequestError:
            self._connection.refuse_masking(task)
            raise

    def _send_keys(self, task: pb.Task, get_diff: Callable[[], Outgoing]) -> None:
        self._checked_diff(task, get_diff)
        attempt = self._attempt(task).for_a_new_roster()
        self._check_model_is_new(attempt)
        if attempt is not self._memory.kept.attempt:
            self._memory.kept.attempt = attempt
            self._memory.save()
        if self._submit(task, pb.MaskingAnswer(keys=attempt.keys(self._site_key))):
            _logger.info(f"Round {task.round}: waiting for the others, to mask the diff with them.")

    def _mask(self, task: pb.Task, get_diff: Callable[[], Outgoing]) -> Outgoing:
        attempt, outgoing = self._attempt(task), self._checked_diff(task, get_diff)
        figures = self._figures(outgoing)
        form = sorted((n, t.shape, str(t.dtype)) for n, t in self._fixed_point.form.items())
        content = digest("content", outgoing.sha256, form, figures.loss, figures.accuracy).hex()
        if attempt.diff not in ("", content):
            raise _SittingOutError("lost", "the diff that it has masked once is lost or damaged")
        self._check_model_is_new(attempt)
        masks = attempt.masks(self._connection.get_masking(task).sealed_shares, content)
        self._memory.kept.models[attempt.model] = attempt.round
        self._memory.save()
        diff, weight = load_file(outgoing.diff), attempt.roster.weight_of([self._name])
        masked = self._fixed_point.masked(diff, figures, weight, masks, attempt.filler())
        return self._folder.hold_masked(stream(masked))

    def _answer(self, task: pb.Task) -> None:
        attempt, asked = self._attempt(task), self._connection.get_masking(task)
        if task.masking_stage == "shares":
            sealed = attempt.share(asked.roster, self._quorum, self._peers)
            answer = pb.MaskingAnswer(sealed_shares=sealed)
        elif task.masking_stage == "signature":
            answer = pb.MaskingAnswer(signature=attempt.sign(asked.survivors, self._site_key))
            _logger.info(f"Round {task.round}: the sum is of {listed(attempt.survivors, 10)}.")
        else:
            shares = attempt.reveal(asked.survivors, asked.signatures)
            answer = pb.MaskingAnswer(unmasking_shares=shares)
        self._memory.save()
        if task.masking_stage == "signature":
            self._folder.drop_unsent()
        if self._submit(task, answer) and task.masking_stage == "unmasking":
            self.forget_secrets()

    def _attempt(self, task: pb.Task) -> Attempt:
        attempt = self._memory.kept.attempt
        if attempt and attempt.round == task.round:
            return attempt
        if task.round <= self._memory.kept.last_round:
            raise UnsafeRequestError("task", f"it goes back to round {task.round}")
        raise _SittingOutError(
            "lost", f"{self._folder.path} lacks its keys. Always rejoin with the same --state"
        )

    def _check_model_is_new(self, attempt: Attempt) -> None:
        if (earlier := self._memory.kept.models.get(attempt.model, attempt.round)) != attempt.round:
            raise _SittingOutError(
                "same-model",
                f"it has masked a diff of the very same model in round {earlier}, and the "
                "difference of two such sums could show a single diff",
            )

    def _checked_diff(self, task: pb.Task, get_diff: Callable[[], Outgoing]) -> Outgoing:
        if self._checked:
            number, outgoing, crc32 = self._checked
            with suppress(OSError, ValueError):
                if number == task.round and crc32 == _crc32_of(outgoing.diff):
                    return outgoing
        outgoing = get_diff()
        if not outgoing.diff.stat().st_size:
            raise _SittingOutError("lost", "it has no diff")
        diff, figures = load_file(outgoing.diff), self._figures(outgoing)
        if problem := self._fixed_point.problem_with(diff, figures):
            raise _SittingOutError("range", f"{problem}. If training diverged, lower the lr")
        self._checked = task.round, outgoing, _crc32_of(outgoing.diff)
        return outgoing

    def _figures(self, outgoing: Outgoing) -> Figures:
        if self._plan.privacy.epsilon:
            return Figures()
        return Figures(outgoing.epoch_losses[-1], outgoing.base_accuracy)

    def _submit(self, task: pb.Task, answer: pb.MaskingAnswer) -> bool:
        verdict = self._connection.submit_masking(task, answer)
        if verdict.outcome == pb.Verdict.REJECTED or (
            verdict.outcome not in _TAKEN and task.masking_stage in ("keys", "shares")
        ):
            _logger.info(
                f"Round {task.round}: its answer does not count, because {verdict.reason}."
            )
        return verdict.outcome in _TAKEN


def _crc32_of(file: Path) -> int:
    with (
        file.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return zlib_ng.crc32(content)


def _quorum_in(terms: str) -> int:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        federation = json.loads(terms)["settings"]["federation"]
        counts = {key: federation[key] for key in ("clients", "per_round", "quorum")}
        return fixed_quorum(FederationSettings.model_validate(counts))
    raise InvalidResponseError("terms", "they do not say how many clients a sum needs")
