"""A client from start to end. Whatever can be checked is checked before it takes a seat."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from fedgant.client import consent, signatures
from fedgant.client.amendments import Amendments, most_rounds
from fedgant.client.connection import Connection, Offer, TaskFeed
from fedgant.client.disclosure import Disclosure
from fedgant.client.evidence import KeptSummary
from fedgant.client.held_out import HeldOut
from fedgant.client.local_data import LeasedData, SiteData, open_validation
from fedgant.client.masking.masker import Masker
from fedgant.client.masking.peers import read_peers
from fedgant.client.masking.pinned_plan import pin_plan
from fedgant.client.options import ClientOptions
from fedgant.client.participant import Participant
from fedgant.client.privacy_record import RunBudget
from fedgant.client.private_tests import PrivateTests
from fedgant.client.resending import Resender
from fedgant.client.sent_log import SentLog
from fedgant.client.shareable_batch import Shareable, settle_batch
from fedgant.client.shared_model import SharedModel
from fedgant.client.state_folder import (
    StateFolder,
    default_state_path,
    default_state_paths,
    has_results,
)
from fedgant.client.training.loop import warn_about_precision
from fedgant.client.training.private import PrivateSgd
from fedgant.client.training.trainer import Trainer
from fedgant.client.validation import InvalidResponseError, check_seat
from fedgant.common import logs
from fedgant.common.config.settings import MetricName
from fedgant.common.config.user_code import is_factory
from fedgant.common.data import own
from fedgant.common.data.images import Images
from fedgant.common.data.sample_batch import warn_of_too_few_groups
from fedgant.common.data.shareable import require_shareable
from fedgant.common.data.site_names import title
from fedgant.common.documents.spending import Spending
from fedgant.common.errors import FedgantError, InputError, is_out_of_memory
from fedgant.common.models.devices import check_device, describe_device
from fedgant.common.names import check_name
from fedgant.common.plan import Choice, Plan
from fedgant.common.privacy.gradients import check_single_images
from fedgant.common.text import counted, dimensions
from fedgant.proto import coordinator_pb2 as pb

_logger = logs.get_logger(__name__)

_FINISHED_WAIT_SECONDS = 10.0
"""A coordinator that is still there may be waiting to hear that the client has its results."""


def join(options: ClientOptions, shared: SharedModel | None = None) -> Path:
    """Takes part in a run, and gives the state folder, which then holds the results."""
    options, shared = _named(options), shared or SharedModel()
    for data in (options.data, options.validation):
        if data is not None:
            own.require_data(data)
    if options.shareable is not None:
        require_shareable(options.shareable)
    check_device(options.device)
    peers = read_peers(options.peers, options.name) if options.peers else None
    finished = _finished_state(options)
    if finished:
        options = replace(options, wait=min(options.wait, _FINISHED_WAIT_SECONDS))
    sent = SentLog(options.coordinator, options.state, options.states)
    # In a context of its own, since it stamps its lines once it has a name.
    with (
        logs.sent_to(*logs.current().handlers),
        closing(Connection(options.coordinator, options.wait, sent, shared.channel)) as connection,
    ):
        shared.stopping.add_done_callback(lambda _: connection.close())
        try:
            offer = _get_offer(connection, options)
        except FedgantError:
            if not finished:
                raise
            _logger.info(f"This client has its results already, in {finished}")
            if options.on_results:
                options.on_results(finished)
            return finished
        try:
            return _take_part(connection, offer, options, shared, peers)
        except consent.TermsRefusedError as refusal:
            connection.refuse_terms(options.name, refusal.setting)
            _say_where_the_log_is(sent)
            raise
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise FedgantError(
                "The GPU is out of memory. Stop whatever else uses it (see nvidia-smi), or choose "
                "another with --device cuda:N, or --device cpu. Then run the command again: this "
                "client keeps its seat and its credit. If no GPU is large enough, a new run needs "
                "a lower training.batch_size."
            ) from None


def _finished_state(options: ClientOptions) -> Path | None:
    """This client's state folder, if it has the results of the invite's run.

    A service that starts again after the coordinator has gone must end well, and not try for ever.
    """
    if not ((invite := options.coordinator.invite) and invite.key):
        return None
    states = [options.state] if options.state else default_state_paths(invite.name, options.states)
    return next((path for path in states if has_results(path, invite.name, invite.key)), None)


def _say_where_the_log_is(log: SentLog) -> None:
    _logger.info(f"All that this client sends is listed in {log.path}")


def _named(options: ClientOptions) -> ClientOptions:
    if options.name is not None:
        check_name(options.name)
    if not (invite := options.coordinator.invite):
        return options
    if options.name not in (None, invite.name):
        raise InputError(f"This invite is for {invite.name}, and only for that. Leave out --name.")
    return replace(options, name=invite.name)


def _get_offer(connection: Connection, options: ClientOptions) -> Offer:
    try:
        return connection.get_plan()
    except InvalidResponseError:
        connection.refuse_terms(options.name, "")
        raise


def _take_part(
    connection: Connection,
    offer: Offer,
    options: ClientOptions,
    shared: SharedModel,
    peers: dict[str, bytes] | None,
) -> Path:
    key = signatures.coordinator_key(offer, options)
    choice = consent.choose_evidence(whole_plan := offer.plan, options)
    offer = replace(offer, plan=(plan := whole_plan.narrowed(choice)))
    consent.check_privacy(plan, options)
    consent.check_rounds(offer.rounds or plan.rounds, options)
    consent.check_secure_aggregation(plan, options, offer.is_late)
    consent.check_training_step(plan, options)
    consent.check_retraining(plan, offer.metric, options)
    evaluates = _evaluates(offer, options)
    shared.build(consent.permitted_model(plan, options), plan, options.device)
    try:
        data, shareable = _open_data(offer, options, shared)
    except InputError as error:
        if not isinstance(error, consent.TermsRefusedError):
            connection.refuse_terms(options.name, "data")
        raise
    with ExitStack() as stack:

        def claim(path: Path) -> StateFolder:
            # Replicas run as another user than the one who collects their receipts.
            is_replica = bool(options.states) and isinstance(data, LeasedData)
            unclaimed = StateFolder(path, plan.run_id, options.keeps_copies, is_replica)
            claimed = stack.enter_context(unclaimed.claimed())
            connection.log.go_on_in(path)
            return claimed

        folder, path = None, options.state
        if invite := options.coordinator.invite:
            path = path or default_state_path(plan.run_id, invite.name, options.states)
        if path:
            folder = claim(path)
            connection.ticket = folder.ticket(options.name)
        allowed = shareable.narrowed(plan) if shareable else plan
        held = len(data.images) if isinstance(data, SiteData) else None
        how = "over TLS" if invite else "unencrypted"
        _logger.info(f"The coordinator at {options.coordinator.address} will get, {how}:")
        disclosure = Disclosure(allowed, options, held, offer.is_late, offer.metric, offer.rounds)
        for line in disclosure.lines():
            _logger.info(line)
        if choice:
            _logger.info(consent.other_choices(whole_plan, choice))
        _say_where_the_log_is(connection.log)
        budget = None
        if plan.privacy.epsilon and isinstance(data, SiteData):
            budget = stack.enter_context(RunBudget.of_site(plan, options, data.sets))
            _logger.info(
                f"With this run, the data has spent {budget.total}. The record is in "
                f"{budget.path.parent}"
            )
        seat = _take_seat(connection, plan, options, data, evaluates, choice, budget)
        check_seat(seat, options.name)
        log = logs.current()
        log.round, log.client = 0, seat.name
        feed = TaskFeed(connection, Amendments(plan, options.max_rounds))
        if not folder:
            path = default_state_path(plan.run_id, seat.name, options.states)
            folder = claim(path)
            _say_where_the_log_is(connection.log)
        pin_plan(folder.path, whole_plan, seat.frozen)
        images = data.load(seat)
        classifier = shared.classifier(plan, options.device, seat.seat, seat.frozen)
        classes = sum(map(bool, images.histogram(len(plan.images.classes))))
        _logger.info(
            f"Joined run {plan.run_id} as {seat.name}, with {counted(len(images), 'image')} "
            f"({dimensions(plan.images.shape)}) in {classes} of {len(plan.images.classes)} "
            f"classes. Training on {describe_device(classifier.device)}."
        )
        warn_about_precision(plan.training, classifier.device)
        receipt = folder.open_receipt(seat.name, offer.terms)
        signatures.pin_key(receipt, key, offer, options, folder.path)
        receipt.evidence = choice.evidence if choice else None
        if plan.privacy.epsilon and not budget:
            budget = RunBudget.of_shard(plan, options, folder.path, seat.shard)
        kept = _kept_summary(plan, images, options, budget)
        summary = None if seat.evidence_settled else kept
        if isinstance(data, LeasedData):
            receipt.samples = len(images)
        elif summary or budget or not kept:
            receipt.samples = _stated_count(images, kept, budget)
        if summary:
            summary.draw_once()
        private = None
        if budget:
            if is_factory(plan.model):
                shared.in_turn(lambda: check_single_images(classifier, plan.model))
            assert receipt.samples
            private = PrivateSgd(plan, receipt.samples, options.epochs, evaluates)
            _declare(private.spending, budget, connection)
            receipt.privacy = budget.entry.spending
        signatures.catch_up(receipt, connection)
        folder.save_receipt(receipt)
        trainer = Trainer(
            plan,
            seat.name,
            classifier,
            images,
            options.epochs,
            shared.frozen,
            options.training_step,
            private,
        )
        feed.meter = None if options.withhold_activity else trainer.meter
        trainer.sent_samples = receipt.evidence_sha256
        if plan.evidence == "samples":
            settle_batch(trainer, shareable, folder.path, seat.evidence_settled)
        feed.on_wanted = Resender(allowed, options, connection, folder, trainer, receipt, kept).ask
        held_out = None
        if (unseen := data.load_held_out(seat)) is not None:
            held_out = HeldOut(
                unseen,
                offer.metric,
                consent.shares_scores(plan, options),
                connection,
                folder,
                receipt,
                PrivateTests(plan, budget) if budget else None,
            )
        masker = None
        if plan.privacy.secure_aggregation:
            samples = receipt.samples or _count_in(kept)
            masker = Masker(offer, seat.name, samples, connection, folder, trainer, peers)
        Participant(
            offer,
            receipt,
            summary,
            connection,
            feed,
            trainer,
            shared,
            folder,
            held_out,
            budget,
            masker,
        ).work()
        # Before it leaves, since a client that has left is not started again.
        if options.on_results:
            options.on_results(folder.path)
        connection.leave()
    return folder.path


def _evaluates(offer: Offer, options: ClientOptions) -> bool:
    """Whether this client will test each round's model. It raises if it cannot do its tests."""
    has_held_out = bool(offer.plan.holdout) or options.validation is not None
    if not (has_held_out or offer.plan.retraining_folds):
        return False
    if not offer.metric:
        raise InputError(
            "The coordinator's fedgant is too old to take tests on held-out images. Ask its "
            "operator for an upgrade, or leave out --validation and use `fedgant evaluate` later."
        )
    if offer.metric not in get_args(MetricName):
        raise InvalidResponseError("settings", "it does not understand evaluation.metric")
    consent.check_metric(offer.metric, options)
    return has_held_out


def _take_seat(
    connection: Connection,
    plan: Plan,
    options: ClientOptions,
    data: SiteData | LeasedData,
    evaluates: bool,
    choice: Choice | None,
    budget: RunBudget | None,
) -> pb.JoinResponse:
    ask = partial(connection.join, plan.run_id, options.name, evaluates=evaluates, choice=choice)
    ask = partial(ask, max_rounds=most_rounds(plan, options.max_rounds))
    if isinstance(data, LeasedData):
        return ask(None)
    kept = _kept_summary(plan, data.images, options, budget)
    if budget:
        token = budget.entry.token
        # One that has lost its record is refused here, before it gives away a second count.
        seat = ask(data.offer(0, token), only_if_seated=True)
        return (
            seat if seat.name else ask(data.offer(_stated_count(data.images, kept, budget), token))
        )
    if not kept:
        return ask(data.offer(len(data.images)))
    # A client that has lost its summary must not give away even a second noisy count.
    seat = ask(data.offer(0), only_if_seated=True)
    if not seat.name:
        return ask(data.offer(kept.draw_once().samples))
    if not (seat.evidence_settled or kept.path.exists()):
        raise InputError(
            f"{seat.name} has joined this run before, but its private summary is not at "
            f"{kept.path}. A new one would spend epsilon again. Join from the same folder, and "
            "with the same --state, as the first time."
        )
    return seat


def _kept_summary(
    plan: Plan, images: Images, options: ClientOptions, budget: RunBudget | None
) -> KeptSummary | None:
    recorded = partial(budget.summary, images) if budget else None
    return (
        KeptSummary(plan, images, options.state, recorded, options.states) if plan.epsilon else None
    )


def _stated_count(images: Images, summary: KeptSummary | None, budget: RunBudget | None) -> int:
    if summary:
        return summary.draw_once().samples
    return budget.count(images) if budget else len(images)


def _count_in(summary: KeptSummary | None) -> int:
    """The count that a client joined with, where its receipt has none."""
    assert summary
    if not summary.path.exists():
        raise InputError(
            "With secure aggregation, a client signs the noisy count that it joined with, and its "
            f"private summary is not at {summary.path}. A new one would spend epsilon again. Join "
            "from the same folder, and with the same --state, as the first time."
        )
    return summary.draw_once().samples


def _declare(spending: Spending, budget: RunBudget, connection: Connection) -> None:
    budget.settle(spending)
    assert budget.entry.spending
    verdict = connection.declare_spending(budget.entry.spending)
    if verdict.outcome == pb.Verdict.REJECTED:
        raise FedgantError(f"The coordinator refuses this client's budget: {verdict.reason}.")
    _logger.info(
        f"For epsilon {spending.epsilon:.4g}, each of up to {counted(spending.steps, 'step')} "
        f"takes an image with a chance of {spending.sample_rate:.3g}, and adds noise of "
        f"{spending.noise_multiplier:g} times what one image can change."
    )


def _open_data(
    offer: Offer, options: ClientOptions, shared: SharedModel
) -> tuple[SiteData | LeasedData, Shareable | None]:
    plan = offer.plan
    if (data := options.data) is not None:
        # Reading a Dataset seeds torch's global generator.
        source = shared.in_turn(lambda: own.open_site(data, plan.images))
        validation = shared.in_turn(lambda: open_validation(options.validation, plan))
        if not (plan.holdout or validation) and options.shareable is None:
            # The count is known already, so a refusal need not wait for the decoding.
            consent.check_sharing(plan, options, len(source), offer.is_late)
        site = SiteData(data, source, plan, validation)
        shareable = shared.in_turn(lambda: Shareable.of(options, source, site, plan))
        allowed = shareable.narrowed(plan) if shareable else plan
        consent.check_sharing(allowed, options, len(site.images), offer.is_late)
        if not offer.is_late:
            count = plan.sample_batch_size(len(site.images))
            if shareable and shareable.count < count and not offer.takes_fewer_samples:
                raise consent.TermsRefusedError(
                    f"The coordinator's fedgant is too old to take fewer than the {count} samples "
                    f"that it asks for, and this client can share {shareable.count}. Add images to "
                    "--shareable, or ask its operator for an upgrade.",
                    "scoring.samples_per_client",
                )
            warn_of_too_few_groups(site.images, count, title(data))
        return site, shareable
    leased = shared.leased(plan, options)
    consent.check_sharing(plan, options, None, offer.is_late)
    return leased, None
