"""What a client has spent of its privacy: in this run, and on the same data in all others.

An answer is on record before it is sent, and is made only once. So whatever is asked again, by a
retry, a restart or a dishonest coordinator, gets the same bytes or none.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import torch
from pydantic import BaseModel, ValidationError

from fedgant.client.consent import TermsRefusedError
from fedgant.client.options import ClientOptions
from fedgant.client.state_folder import Outgoing, StateFolder, default_run_path
from fedgant.common import logs
from fedgant.common.data.images import Images
from fedgant.common.documents.spending import Spending
from fedgant.common.errors import InputError
from fedgant.common.files import (
    exclusive,
    sha256,
    sync,
    sync_folder,
    user_state_folder,
    write_atomically,
)
from fedgant.common.limits import MAX_IMAGES
from fedgant.common.names import file_stem
from fedgant.common.plan import MIN_SAMPLES, Plan
from fedgant.common.privacy.budget import Budget, class_count_sensitivity
from fedgant.common.privacy.gaussian import secret_noise
from fedgant.common.privacy.summary import summarise
from fedgant.common.tensors.state_dicts import encode
from fedgant.common.text import counted
from fedgant.proto import coordinator_pb2 as pb

_logger = logs.get_logger(__name__)

_ENTRY = "run.json"


class DataSet(BaseModel):
    """What the record knows a site's --data or --validation by."""

    path: str | None
    sha256: str
    """Of the decoded images and their labels."""
    images: int
    form: str
    """A hash of what decoding them depends on, which the coordinator chooses."""

    @classmethod
    def of(cls, data: object, images: Images, plan: Plan) -> Self:
        form = plan.images.model_dump_json(include={"classes", "shape", "window", "task"})
        return cls(
            path=str(data.resolve()) if isinstance(data, Path) else None,
            sha256=images.fingerprint(""),
            images=len(images),
            form=sha256(form.encode()),
        )

    def may_be(self, other: "DataSet") -> bool:
        if self.sha256 == other.sha256 or (self.path and self.path == other.path):
            return True
        return self.form != other.form and self.images == other.images


class Entry(BaseModel):
    """One client's part in one private run. It never leaves the site."""

    run_id: str
    name: str | None
    coordinator: str
    date: str
    data: list[DataSet]
    plan_sha256: str
    token: str
    """It takes the place of the data's hash, by which the coordinator knows a client again."""
    epsilon: float
    delta: float
    """These two are the run's limit, at a delta of 0.00001 or less."""
    spending: Spending | None = None

    def has_data_of(self, other: "Entry") -> bool:
        return any(own.may_be(theirs) for own in self.data for theirs in other.data)


def record_folder() -> Path:
    return user_state_folder() / "privacy"


def new_entry(plan: Plan, options: ClientOptions, data: list[DataSet]) -> Entry:
    budget = Budget.of(plan)
    return Entry(
        run_id=plan.run_id,
        name=options.name,
        coordinator=str(options.coordinator.address),
        date=datetime.now(UTC).date().isoformat(),
        data=data,
        plan_sha256=sha256(plan.to_wire().encode()),
        token=secrets.token_hex(32),
        epsilon=round(budget.usual_epsilon, 9),
        delta=budget.usual_delta,
    )


def _read(file: Path) -> Entry:
    try:
        return Entry.model_validate_json(file.read_bytes())
    except ValidationError:
        raise InputError(
            f"{file} is damaged, so it is not known what that run has spent. Restore it from a "
            "backup. If that run is over, you may move its folder away, and count it by hand."
        ) from None


def runs_on(entry: Entry) -> dict[Path, Entry]:
    """The private runs on record with this entry's data, or with its run and name."""
    found = {file.parent: _read(file) for file in sorted(record_folder().glob(f"*/{_ENTRY}"))}
    return {
        folder: other
        for folder, other in found.items()
        if entry.has_data_of(other) or (entry.name and _is_same_seat(entry, other))
    }


def _is_same_seat(entry: Entry, other: Entry) -> bool:
    return (entry.run_id, entry.name) == (other.run_id, other.name)


def describe_total(entries: list[Entry]) -> str:
    """Guarantees add up, however each run's terms were chosen."""
    epsilon, delta = sum(one.epsilon for one in entries), sum(one.delta for one in entries)
    return f"epsilon {epsilon:.4g} at delta {delta:.2g}, in {counted(len(entries), 'private run')}"


class RunBudget:
    """One client's budget in one run, with every answer that has been paid for from it."""

    def __init__(
        self, plan: Plan, path: Path, entry: Entry, earlier: list[Entry], marks: Path | None = None
    ) -> None:
        """`marks` gets an empty file for each answer, which shows if the record has lost one."""
        self.budget = Budget.of(plan)
        self.path, self.entry = path, entry
        self.total = describe_total([*earlier, entry])
        self._plan, self._marks = plan, marks

    @staticmethod
    @contextmanager
    def of_site(plan: Plan, options: ClientOptions, data: list[DataSet]) -> Iterator["RunBudget"]:
        """Opens this run's entry in the user's record, or makes it if the limits allow."""
        import filelock

        entry, root = new_entry(plan, options, data), record_folder()
        # The count is needed to join, so the place cannot depend on the name that is given then.
        own = sha256(f"{plan.run_id} {options.name} {data[0].sha256}".encode())[:16]
        marks = (options.state or default_run_path(plan.run_id, options.states)) / f"answered-{own}"
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Two runs that start at once must count each other.
            with filelock.FileLock(root / "lock"):
                others = runs_on(entry)
                path = next((p for p in others if _is_same_seat(entry, others[p])), None)
                if path:
                    entry = _as_begun(others.pop(path), entry, path)
                elif marks.exists():
                    raise InputError(
                        f"This client has joined run {plan.run_id} before, and {root} has no "
                        "record of what it has spent. A new one would spend epsilon again. Join "
                        "as the same user, and with the same XDG_STATE_HOME."
                    )
                else:
                    _check_total([*others.values(), entry], options)
                    path = root / f"{entry.date}-{file_stem(plan.run_id)}-{secrets.token_hex(4)}"
                    _create(path, entry)
        except PermissionError as error:
            raise InputError(
                f"A private run keeps a record of what it spends in {root}, and cannot "
                f"({error.strerror}). Set XDG_STATE_HOME to a folder that lasts."
            ) from None
        with exclusive(path / "lock", path, "client", "--name"):
            yield RunBudget(plan, path, entry, [*others.values()], marks)

    @staticmethod
    def of_shard(plan: Plan, options: ClientOptions, folder: Path, shard: int) -> "RunBudget":
        """A shard is the coordinator's own data, so its entry stays in the state folder."""
        path = folder / f"privacy-{file_stem(plan.run_id)}-{shard + 1}"
        entry = new_entry(plan, options, [])
        if (path / _ENTRY).exists():
            entry = _as_begun(_read(path / _ENTRY), entry, path)
        else:
            _create(path, entry)
        return RunBudget(plan, path, entry, [])

    def settle(self, spending: Spending) -> None:
        """Fixes the steps and the noise, which a restart must not change."""
        if self.entry.spending is None:
            self.entry.spending = spending
            _write(self.path, self.entry)
        elif self.entry.spending.model_dump(exclude={"epsilon"}) != spending.model_dump(
            exclude={"epsilon"}
        ):
            raise InputError(
                f"This client began the run with a budget for {self.entry.spending.steps:,} steps, "
                f"and would now take {spending.steps:,}, or other noise. Give the same --epochs "
                "as the first time, with the same version of fedgant."
            )

    def answer(self, key: str, question: str, make: Callable[[], bytes]) -> bytes | None:
        """Calls `make` at most once for a key. None if the key was spent on another question."""
        file, asked = self._file(key), sha256(question.encode()).encode()
        if not file.exists():
            if self._marks and (self._marks / key).exists():
                raise InputError(
                    f"{file} is lost. Restore it: a new one would spend epsilon again."
                )
            content = make()
            write_atomically(file, [asked, sha256(content).encode(), content], secret=True)
        if self._marks:
            self._marks.mkdir(parents=True, exist_ok=True)
            (self._marks / key).touch()
        kept = file.read_bytes()
        if sha256(content := kept[128:]).encode() != kept[64:128]:
            raise InputError(f"{file} is damaged. Restore it: a new one would spend epsilon again.")
        return content if kept[:64] == asked else None

    def diff(self, task: pb.Task, folder: StateFolder, train: Callable[[], Outgoing]) -> Outgoing:
        """Trains once for a round, the audition or a fold. It is empty if that is not to be had."""
        made: list[Outgoing] = []

        def make() -> bytes:
            made.append(train())
            with made[0].diff.open("rb") as file:
                sync(file.fileno())
            return made[0].sha256.encode()

        key = f"solo-{task.fold + 1}" if task.kind == pb.Task.SOLO else f"diff-{task.round}"
        digest = self.answer(key, task.model, make)
        if made:
            return made[0]
        if digest and (file := folder.find_copy(digest.decode())):
            return Outgoing(file, digest.decode(), [], 0)
        _logger.warning(
            "Warning: this client has already trained for this task, and "
            f"{'has lost that diff' if digest else 'from another model'}. Training again would "
            "spend more than its epsilon, so it sits the task out."
        )
        (nothing := self.path / "no-diff").touch()
        return Outgoing(nothing, sha256(b""), [], 0)

    def summary(self, images: Images) -> bytes:
        def make() -> bytes:
            assert self._plan.epsilon
            return encode(vars(summarise(images, self._plan.images, self._plan.epsilon)))

        content = self.answer("summary", "", make)
        assert content
        return content

    def count(self, images: Images) -> int:
        (noisy,) = self._noisy("count", [len(images)], 1)
        return min(max(noisy, MIN_SAMPLES), MAX_IMAGES)

    def class_counts(self, images: Images) -> list[int]:
        """A count within twice the noise of zero is taken as zero."""
        spec = self._plan.images
        sensitivity = class_count_sensitivity(spec)
        least = 2 * sensitivity * self.budget.other_noise["class_counts"]
        noisy = self._noisy("class_counts", images.histogram(len(spec.classes)), sensitivity)
        return [count if count >= least else 0 for count in noisy]

    def _noisy(self, key: str, counts: list[int], sensitivity: float) -> list[int]:
        def make() -> bytes:
            noise = sensitivity * self.budget.other_noise[key] * secret_noise([len(counts)])
            return " ".join(
                map(str, (torch.tensor(counts) + noise).round().long().tolist())
            ).encode()

        content = self.answer(key, "", make)
        assert content
        return [int(number) for number in content.split()]

    def _file(self, key: str) -> Path:
        return self.path / f"answer-{key}"


def _create(path: Path, entry: Entry) -> None:
    path.mkdir(mode=0o700, exist_ok=True)
    sync_folder(path.parent)
    _write(path, entry)


def _write(path: Path, entry: Entry) -> None:
    write_atomically(path / _ENTRY, f"{entry.model_dump_json(indent=2)}\n".encode(), secret=True)


def _as_begun(begun: Entry, now: Entry, path: Path) -> Entry:
    if begun.plan_sha256 != now.plan_sha256:
        raise InputError(
            f"This client began run {now.run_id} under other terms, or chose other evidence, and "
            f"its budget was shared out for those (see {path}). Give the same --max-epsilon as the "
            "first time. If you did, tell the run's operator: the terms are meant to be fixed."
        )
    if [one.sha256 for one in begun.data] != [one.sha256 for one in now.data]:
        raise InputError(
            f"This client's data has changed since it joined run {now.run_id} (see {path}), and "
            "beginning again would spend epsilon twice on the images that stayed. Give the same "
            "--data and --validation as before, or ask for a new run."
        )
    return begun


def _check_total(entries: list[Entry], options: ClientOptions) -> None:
    most = options.max_total_epsilon
    if most is not None and round(sum(entry.epsilon for entry in entries), 6) > most:
        raise TermsRefusedError(
            f"With this run, the data would have spent {describe_total(entries)}, and "
            f"--max-total-epsilon is {most:g}. Nothing has been sent but this refusal. The record "
            f"is in {record_folder()}.",
            "privacy.epsilon",
        )
