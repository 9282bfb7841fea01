"""What a client hears of the operator's changes to its run, and how many rounds it then does."""

from collections.abc import Sequence

from pydantic import ValidationError

from fedgant.client.validation import InvalidResponseError
from fedgant.common import logs
from fedgant.common.config.settings import MAX_ROUNDS
from fedgant.common.documents.amendment import ROUNDS, Amendment
from fedgant.common.plan import Plan
from fedgant.common.wire.status import fields_of
from fedgant.proto import coordinator_pb2 as pb

_logger = logs.get_logger(__name__)


def most_rounds(plan: Plan, max_rounds: int | None) -> int:
    """The most that this client does. A private run's budget covers only the planned ones."""
    return min(max_rounds or MAX_ROUNDS, plan.rounds if plan.privacy.epsilon else MAX_ROUNDS)


class Amendments:
    """The amendments that the coordinator has told of. They come with the task that needs them."""

    def __init__(self, plan: Plan, max_rounds: int | None) -> None:
        self._plan = plan
        self._most = most_rounds(plan, max_rounds)
        self.heard: tuple[Amendment, ...] = ()

    @property
    def rounds(self) -> int:
        """The run's number of rounds, as far as this client allows."""
        given = [c.after for one in self.heard for c in one.changes if c.key == ROUNDS and c.after]
        return min(max(int(given[-1]), 1) if given else self._plan.rounds, self._most)

    def hear(self, messages: Sequence[pb.Amendment]) -> None:
        """Takes the whole list, which is sent whenever it has grown."""
        try:
            told = tuple(Amendment.model_validate(fields_of(message)) for message in messages)
        except ValidationError:
            raise InvalidResponseError("amendments", "it cannot read them") from None
        for amendment in told[len(self.heard) :]:
            _logger.info(amendment.describe())
        self.heard += told[len(self.heard) :]
