"""Deleting from a finished run's folder what the clients sent, and all that was made from it."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedgant.common.errors import InputError
from fedgant.common.files import sync_folder, write_atomically
from fedgant.server.logic.state import State
from fedgant.server.logic.stored_files import files_kept_by_purge
from fedgant.server.presentation.files import remove_images_from_page
from fedgant.server.presentation.page.gallery import gallery_in
from fedgant.server.storage.folders import ResultsFolder, RunFolder

_HOSTED_CLIENTS_FILES = (
    "summary-*",
    "*-diff*",
    "unsent*",
    "pulled-*",
    "audition-logits",
    "masking-*",
    "privacy-*/answer-*",
)
"""What a client of `fedgant run` may have left in its state folder, beside its results."""


@dataclass(frozen=True)
class Purge:
    """What is left to delete in a run folder."""

    run: RunFolder
    state: State
    files: Mapping[str, list[Path]]
    """By what they hold."""
    pages: list[ResultsFolder]
    """The results whose page shows generated images."""

    @classmethod
    def of(cls, run: RunFolder, state: State) -> "Purge":
        results, files = [run, *run.rescorings()], dict[str, list[Path]]()
        for kind, file in _unneeded(run, state, results):
            files.setdefault(kind, []).append(file)
        return cls(run, state, files, [r for r in results if _shows_images(r, state)])

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.pages)

    def carry_out(self) -> None:
        """The mark comes first, so that a folder verifies wherever this is killed."""
        run = self.run
        with run.claimed():
            if not run.is_purged:
                write_atomically(run.purge_mark, b"")
            for result in self.pages:
                remove_images_from_page(result)
            files = [file for kind in self.files.values() for file in kind]
            for file in files:
                file.unlink(missing_ok=True)
            for folder in {file.parent for file in files}:
                sync_folder(folder)
            for draft in run.rescored.glob("*.partial"):
                shutil.rmtree(draft)
            for result in (run, *run.rescorings()):
                # The operator may have put something else there.
                with suppress(OSError):
                    result.test_set.parent.rmdir()


def purgeable_state(run: RunFolder) -> State:
    if not run.holds_run:
        raise InputError(
            f"There is no run in {run.path}. Give the one folder that the coordinator wrote to. An "
            "export has nothing to purge."
        )
    state, is_in_use = run.store.load(), run.is_in_use()
    if is_in_use is None:
        raise InputError(f"{run.path} belongs to another user. Run this as that user.")
    if is_in_use:
        advice = "Stop it with Ctrl-C" if state.finished else "Let it finish"
        raise InputError(f"A coordinator is using {run.path}. {advice}, and purge it then.")
    if not state.scores:
        raise InputError(
            f"The run in {run.path} has no result yet, and needs its files to make one. It has "
            f"finished {state.rounds_done} of its {state.total_rounds} rounds. Resume it with the "
            "command that started it, after `fedgant stop` if it is to end early. To abandon it, "
            "delete the whole folder."
        )
    return state


def _unneeded(
    run: RunFolder, state: State, results: list[ResultsFolder]
) -> Iterator[tuple[str, Path]]:
    """Every stored file goes unless it is listed as kept, so a new kind cannot be overlooked."""
    kept, kinds = {*map(run.blobs.path, files_kept_by_purge(state))}, _kinds_of_stored(state)
    stored = sorted({*run.blobs.path("").parent.glob("*")} - kept)
    for file in (file for file in stored if file.suffix != ".partial"):
        yield kinds.get(file.stem, "Earlier joint models, and other working files"), file
    unfinished = [file for file in stored if file.suffix == ".partial"]
    for result in results:
        for file in filter(Path.exists, result.confidential):
            yield "Generated images, and their generator", file
        for file in (*result.confidential, result.page):
            unfinished += file.parent.glob(f"{file.name}.partial")
    unfinished += (file for file in run.rescored.glob("*.partial/**/*") if not file.is_dir())
    for file in unfinished:
        yield "Uploads and results that were cut short", file
    left = {file for name in _HOSTED_CLIENTS_FILES for file in run.clients.glob(f"*/{name}")}
    for file in sorted(left):
        yield "Summaries and working files in clients/", file


def _kinds_of_stored(state: State) -> dict[str, str]:
    kinds: dict[str, str] = {}

    def name(kind: str, *files: str | None) -> None:
        kinds.update({file: kind for file in files if file})

    models, sums = "Clients' models and diffs", "Sums of the tests on held-out images"
    for client in state.clients.values():
        is_summary = state.plan_of(client.name).epsilon
        name("Private summaries" if is_summary else "Shared images", client.evidence)
        name(models, client.audition.file if client.audition else None, *client.solos.values())
        name(sums, client.alone.file if client.alone else None)
    for round_ in state.rounds:
        name(models, *(diff.file for diff in round_.diffs.values()), *round_.corrected.values())
        name("Sketches of the diffs", round_.sketches)
    for tests in filter(None, (state.final_tests, *(round_.tests for round_ in state.rounds))):
        name(sums, *(sent.file for sent in tests.sums.values()))
    for bundle in state.retraining.bundles if state.retraining else ():
        name("Coalitions' models", bundle.file)
        name("Reports on those models, of which evidence/ keeps a copy", *bundle.files.values())
    return kinds


def _shows_images(result: ResultsFolder, state: State) -> bool:
    page = result.page
    return page.is_file() and bool(gallery_in(page.read_text(errors="replace"), state))
