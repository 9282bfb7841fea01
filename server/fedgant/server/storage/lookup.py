"""Which folder a command means, and whether the run in it is to be resumed."""

import contextlib
import itertools
import json
import shlex
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from fedgant.common import logs
from fedgant.common.config.loader import by_key
from fedgant.common.config.settings import Settings
from fedgant.common.documents.amendment import AMENDABLE
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.text import listed
from fedgant.server.logic.amendable import Values, amendable_values, amended
from fedgant.server.logic.amendments import problems_with, values_so_far
from fedgant.server.logic.events import SettingsAmended
from fedgant.server.logic.state import State
from fedgant.server.storage.folders import RunFolder

_logger = logs.get_logger(__name__)


def runs_below(parent: Path) -> list[RunFolder]:
    """Lists the run folders in `parent`, the most recently active first."""
    folders = [folder for path in parent.glob("*") if (folder := RunFolder(path)).holds_run]
    return sorted(folders, key=lambda folder: folder.store.path.stat().st_mtime, reverse=True)


def _unfinished_below(parent: Path) -> Iterator[tuple[RunFolder, State]]:
    for folder in runs_below(parent):
        # A folder that is damaged, or from a newer version, is no reason not to start.
        with contextlib.suppress(FedgantError):
            if not (state := folder.store.load()).finished:
                yield folder, state


def folder_to_manage(path: Path) -> RunFolder:
    """Finds the run folder that a command means by `path`.

    A folder of runs means the one that is live or, failing that, the one that is unfinished.
    """
    folder = RunFolder(path)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give the run's folder, as in runs/first.")
    if folder.holds_run:
        return folder
    if not (runs := runs_below(path)):
        # Invites made in here would belong to none of the runs that are about to appear below it.
        if path.resolve().name == "runs":
            raise InputError(
                f"There is no run in {path} yet. Wait until the coordinator says that it listens, "
                f"or name a folder for a new run, such as {path / 'first'}."
            )
        return folder
    meant = [run for run in runs if run.is_in_use()] or [run for run, _ in _unfinished_below(path)]
    if len(meant) != 1:
        raise InputError(
            f"{path} is a folder of runs, and it is not clear which is meant. Give one, such as "
            f"{(meant or runs)[0].path}, or a new folder for a run that has not started."
        )
    return meant[0]


def choose_folder(parent: Path, settings: Settings, sites: Sequence[str]) -> RunFolder:
    """The newest idle, unfinished run with these settings, or else a folder for a new one."""
    passed_over = []
    for folder, state in _unfinished_below(parent):
        if folder.is_in_use() is False:
            if not (changed := differences(state, settings, sites)):
                return folder
            why = (
                f"Not resuming {folder.path}, whose settings differ: {listed(changed.values(), 3)}"
            )
            if command := _amending(folder, state, settings, changed):
                why += f"\nTo go on with that run, give it as --out, and first run: {command}"
            passed_over.append(why)
    if passed_over:
        _logger.info(passed_over[0])
    stamp = datetime.now(UTC).strftime("%Y%m%d-%H%M%S")
    names = itertools.chain([stamp], (f"{stamp}-{n}" for n in itertools.count(2)))
    return RunFolder(next(parent / name for name in names if not (parent / name).exists()))


def check_folder(
    folder: RunFolder, settings: Settings, sites: Sequence[str], allow_finished: bool
) -> State | None:
    """Gives the run that is to be resumed, if any.

    It refuses a folder in which this run would overwrite or continue something else.
    """
    if not folder.holds_run:
        if taken := [path for path in folder.results + folder.presentation if path.exists()]:
            raise InputError(f"{taken[0]} would be overwritten. Choose another --out.")
        return None
    state = folder.store.load()
    if state.finished and not allow_finished:
        raise InputError(
            f"{folder.path} holds a finished run, which is never overwritten. Choose another "
            f"--out, or see its results with: fedgant status {folder.path}"
        )
    if changed := differences(state, settings, sites):
        heading = (
            f"{folder.path} holds a run with other settings. Restore them to resume it, or choose "
            "another --out."
        )
        command = _amending(folder, state, settings, changed)
        advice = command and f"\nTo go on with that run under the new values, first run: {command}"
        raise InputError("\n  ".join([heading, *changed.values()]) + advice)
    return state


def amend_words(values: Values) -> list[str]:
    """The arguments of `fedgant amend` that give these values."""
    texts = {key: "null" if value is None else f"{value:.12g}" for key, value in values.items()}
    return [word for key, text in texts.items() for word in ("--set", f"{key}={text}")]


def _amending(folder: RunFolder, state: State, settings: Settings, changed: Iterable[str]) -> str:
    """The command that gives the run these settings. It is empty if the run would refuse that."""
    if not {*changed} <= AMENDABLE.keys():
        return ""
    wanted = {key: value for key, value in amendable_values(settings).items() if key in changed}
    if problems_with(state, SettingsAmended(values=wanted, at=0)):
        return ""
    return shlex.join(["fedgant", "amend", str(folder.path), *amend_words(wanted)])


def as_begun(state: State, settings: Settings) -> Settings:
    """Settings that resume this run, with the values of its terms in place of any amended ones."""
    return amended(settings, next(values_so_far(state))) if state.amendments else settings


def differences(state: State, settings: Settings, sites: Sequence[str]) -> dict[str, str]:
    """A line for each key. An amendable one may have any value that it has had in this run."""
    charter = state.charter
    before = dict(by_key(state.settings.model_dump(mode="json")), **{"--data": charter.sites})
    now = dict(by_key(settings.model_dump(mode="json")), **{"--data": tuple(sites)})
    # The data may move. What it holds is checked when it is loaded.
    free = {"data.root"}
    free |= {k for values in values_so_far(state) for k in values if values[k] == now[k]}
    if not charter.terms:
        # Format 1 had other defaults for these, which such a run keeps.
        sections = {
            "scoring.gant.steps": settings.scoring.gant,
            "federation.max_weight": settings.federation,
        }
        free |= {k for k, s in sections.items() if k.rpartition(".")[2] not in s.model_fields_set}
    shown = partial(json.dumps, ensure_ascii=False)
    return {
        key: f"{key}: was {shown(before.get(key))}, is now {shown(now.get(key))}"
        for key in before | now
        if before.get(key) != now.get(key) and key not in free
    }
