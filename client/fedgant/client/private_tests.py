"""A private client's tests. It answers no more of them than its plan has budgeted for."""

from collections.abc import Callable, Iterable

from torch import Tensor

from fedgant.client.privacy_record import RunBudget
from fedgant.client.validation import InvalidResponseError
from fedgant.common.data.images import Images
from fedgant.common.plan import Plan
from fedgant.common.privacy.noisy_counts import Noisy, NoisyCounts, Occasion, noise_of_test
from fedgant.common.privacy.noisy_reports import (
    Bands,
    NoisyReport,
    noisy_leads,
    noisy_totals,
    report_deviation,
)
from fedgant.proto import coordinator_pb2 as pb


class PrivateTests:
    def __init__(self, plan: Plan, budget: RunBudget) -> None:
        self._plan, self._budget = plan, budget

    def counts(self, task: pb.Task, logits: Tensor, images: Images, with_scores: bool) -> bytes:
        """Of one model on the held-out images."""
        occasion: Occasion = "final" if task.final else "round"
        if task.kind == pb.Task.AUDITION:
            occasion = "audition"
        if not (noise := noise_of_test(self._plan, occasion)):
            raise InvalidResponseError("task", "it asks for a test that the privacy budget lacks")
        content = self._budget.answer(
            f"test-{task.round if occasion == 'round' else occasion}",
            task.model,
            lambda: NoisyCounts.of(logits, images.y, images.groups, noise, with_scores).encode(),
        )
        if content is None:
            raise InvalidResponseError("task", f"it asks for a second test in round {task.round}")
        return content

    def report(
        self, task: pb.Task, labels: Tensor, logits: Callable[[], Iterable[Tensor]]
    ) -> bytes:
        """Of a bundle on one fold. It is empty if the fold's budget does not reach that far."""
        bands, deviation = Bands.of(task.class_weights), report_deviation(self._plan)
        fold, models = f"fold-{task.fold + 1}", len(task.slots)

        def answer(key: str, question: str, make: Callable[[], Noisy]) -> Noisy | None:
            sent = self._budget.answer(key, question, lambda: make().model_dump_json().encode())
            return Noisy.model_validate_json(sent) if sent else None

        weights = str(list(task.class_weights))
        totals = answer(f"{fold}-totals", weights, lambda: noisy_totals(labels, bands, deviation))
        # The fold's models are numbered as they come, and a report takes the next few numbers.
        first = 0
        while totals and first + models <= self._plan.fold_models:
            key = f"{fold}-from-{first}"
            taken = int(self._budget.answer(f"{key}-models", "", lambda: b"%d" % models) or b"")
            if taken == models and (
                leads := answer(
                    key,
                    f"{task.model} {list(task.slots)}",
                    lambda: noisy_leads(logits(), labels, bands, deviation),
                )
            ):
                return NoisyReport(totals=totals, leads=leads).encode()
            first += taken
        return b""
