"""A seated client doing its tasks, until it has the results."""

import json
from collections.abc import Callable

from fedgant.client.connection import Connection
from fedgant.client.retrying import SupersededError
from fedgant.client.state_folder import StateFolder
from fedgant.client.task_feed import TaskFeed
from fedgant.client.trainer import Trainer
from fedgant.common.errors import FedgantError
from fedgant.common.plan import Plan
from fedgant.common.status import Contribution
from fedgant.common.tensors import encode
from fedgant.proto import coordinator_pb2 as pb


class Participant:
    def __init__(
        self,
        plan: Plan,
        name: str,
        connection: Connection,
        feed: TaskFeed,
        trainer: Trainer,
        folder: StateFolder,
        say: Callable[[str], None],
    ) -> None:
        self._plan = plan
        self._name = name
        self._connection = connection
        self._feed = feed
        self._trainer = trainer
        self._folder = folder
        self._say = say

    def work(self) -> None:
        task = pb.Task()
        while (task := self._feed.next_after(task)).kind != pb.Task.COLLECT:
            if task.kind == pb.Task.ABANDON:
                self._connection.leave()
                raise FedgantError(f"The run has failed. {task.reason}")
            try:
                if task.kind == pb.Task.AUDITION:
                    self._submit_evidence()
                if task.kind in (pb.Task.AUDITION, pb.Task.TRAIN):
                    self._train_and_push(task)
            except SupersededError:
                self._say(f"{_title(task)} closed before this client had finished.")
        self._collect(task)

    def _submit_evidence(self) -> None:
        samples, _ = self._trainer.split_for_audition()
        histogram = self._trainer.data.histogram(len(self._plan.images.classes))
        self._mention("The histogram", self._connection.submit_histogram(histogram))
        content = encode({"x": samples.x, "y": samples.y})
        self._mention("The sample batch", self._connection.submit_samples(content))

    def _train_and_push(self, task: pb.Task) -> None:
        def before_step() -> None:
            self._feed.check_current(task)

        if outgoing := self._folder.find_unsent(self._name, task):
            self._say(f"{_title(task)}: sending the diff from before the restart.")
        else:
            base = self._connection.pull_model(task.model)
            if task.kind == pb.Task.AUDITION:
                outgoing = self._trainer.audition(base, before_step)
            else:
                outgoing = self._trainer.train_round(task.round, base, before_step)
            self._folder.hold_unsent(self._name, task, outgoing)
        verdict = self._connection.push_diff(self._plan.run_id, task, outgoing)
        self._folder.drop_unsent()
        self._mention(f"{_title(task)}: the diff", verdict)
        if task.kind == pb.Task.AUDITION:
            self._say("Waiting for round 1, which starts when every client has auditioned.")
        elif task.round == self._plan.rounds:
            self._say("Waiting for the results.")

    def _mention(self, subject: str, verdict: pb.Verdict) -> None:
        if verdict.outcome not in (pb.Verdict.ACCEPTED, pb.Verdict.DUPLICATE):
            self._say(f"{subject} does not count, because {verdict.reason}.")

    def _collect(self, task: pb.Task) -> None:
        report = self._connection.pull_report()
        self._folder.save_results(self._connection.pull_model(task.model), report)
        self._connection.leave()
        content = json.loads(report)
        entry = next((c for c in content["clients"] if c["name"] == self._name), None)
        own = Contribution.model_validate(entry or {"name": self._name})
        if own.share is not None:
            payout = f", which is {own.payout} of the budget" if own.payout else ""
            self._say(f"The share of {own.name} is {own.share:.1%}{payout}.")
        if own.gant is not None:
            self._say(f"Its GANT score is {own.gant:.3f}.")
        for line in (*own.flags, *content["notes"]):
            self._say(line)
        self._say(f"The final model and the report are in {self._folder.path}")


def _title(task: pb.Task) -> str:
    return "The audition" if task.kind == pb.Task.AUDITION else f"Round {task.round}"
