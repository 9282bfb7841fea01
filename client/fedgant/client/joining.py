"""A client from start to end. Whatever can be checked is checked before it takes a seat."""

from collections.abc import Callable
from contextlib import ExitStack, closing

import torch

from fedgant.client import consent
from fedgant.client.connection import Connection
from fedgant.client.local_data import LeasedData, OwnData
from fedgant.client.options import ClientOptions
from fedgant.client.participant import Participant
from fedgant.client.state_folder import StateFolder, default_state_path
from fedgant.client.task_feed import TaskFeed
from fedgant.client.trainer import Trainer
from fedgant.common.data import own
from fedgant.common.devices import choose_device, describe_device
from fedgant.common.errors import FedgantError
from fedgant.common.inference import Classifier
from fedgant.common.models import build_model
from fedgant.common.names import check_name
from fedgant.common.plan import Plan
from fedgant.common.wording import counted, dimensions


def join(options: ClientOptions, say: Callable[[str], None]) -> None:
    if options.name is not None:
        check_name(options.name)
    if options.data:
        own.require_data(options.data)
    choose_device(options.device)
    with closing(Connection(options.address, options.wait, say)) as connection:
        try:
            _take_part(connection, connection.get_plan(), options, say)
        except torch.OutOfMemoryError:
            raise FedgantError(
                "The GPU is out of memory. Free some, or choose another --device, and join again."
            ) from None


def _take_part(
    connection: Connection, plan: Plan, options: ClientOptions, say: Callable[[str], None]
) -> None:
    torch.set_num_threads(plan.training.threads)
    model = build_model(consent.permitted_model(plan, options), plan.images, plan.seed)
    data = _open_data(plan, options, say)
    with ExitStack() as stack:
        folder = None
        if options.state:
            folder = stack.enter_context(StateFolder(options.state, plan.run_id).claimed())
        for line in consent.disclosure(plan, options, data.offer.samples if data.offer else None):
            say(line)
        seat = connection.join(plan.run_id, options.name, data.offer)
        feed = TaskFeed(connection)
        if not folder:
            path = default_state_path(plan.run_id, seat.name)
            folder = stack.enter_context(StateFolder(path, plan.run_id).claimed())
        images, device = data.load(seat), choose_device(options.device, seat.seat)
        say(
            f"Joined run {plan.run_id} as {seat.name}, with {counted(len(images), 'image')} "
            f"({dimensions(plan.images.shape)}) in {len(images.y.unique())} of "
            f"{len(plan.images.classes)} classes. Training on {describe_device(device)}."
        )
        classifier = Classifier(model, plan.images, device)
        trainer = Trainer(plan, seat.name, classifier, images, options.epochs, say)
        Participant(plan, seat.name, connection, feed, trainer, folder, say).work()


def _open_data(
    plan: Plan, options: ClientOptions, say: Callable[[str], None]
) -> OwnData | LeasedData:
    if options.data:
        source = own.open_site(options.data, plan.images)
        consent.check_sharing(plan, options, len(source))
        return OwnData(options.data, source, plan)
    leased = LeasedData(plan, options, say)
    consent.check_sharing(plan, options, None)
    return leased
