"""The clients of `fedgant run`: their names, their data and their folders."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fedgant.client.options import ClientOptions
from fedgant.common import logs
from fedgant.common.config.settings import Settings
from fedgant.common.config.user_code import ModelSource, is_factory
from fedgant.common.data.site_names import identity, site_name, title
from fedgant.common.errors import InputError
from fedgant.common.names import shard_name, unused_name
from fedgant.common.text import listed
from fedgant.common.wire.channel import Destination
from fedgant.common.wire.network import Address
from fedgant.server.logic.members import notes_on_owners
from fedgant.server.logic.state import State
from fedgant.server.report.sentences import sentence

if TYPE_CHECKING:
    # These load torch, and a mistake in the config should be reported before that.
    from fedgant.client.training.loop import TrainingStep
    from fedgant.common.data.own import OwnData

_MOST_WITH_COPIES = 32
"""With more clients, their copies of their diffs would take too much of the one disk."""


def named(sites: "Sequence[OwnData]") -> "dict[str, OwnData]":
    """Names each site after its data.

    Names are given here and not by order of arrival, because the seeds derive from them.
    """
    by_name: dict[str, OwnData] = {}
    for site in sites:
        by_name[unused_name(site_name(site), by_name)] = site
    return by_name


def paired(names: Collection[str], validation: "Sequence[OwnData]") -> "dict[str, OwnData]":
    """Gives each site the validation data in its place, if there is any."""
    if validation and len(validation) != len(names):
        raise InputError(
            f"There {'is' if len(validation) == 1 else 'are'} {len(validation)} --validation for "
            f"{len(names)} --data. Give one for each, in the same order, or leave them out and set "
            "evaluation.holdout."
        )
    return dict(zip(names, validation, strict=False))


@dataclass(frozen=True)
class LocalClients:
    """The clients that `fedgant run` starts, with their data and any code of the user's."""

    sites: "Mapping[str, OwnData]" = field(default_factory=dict)
    """By name. With none, each client leases a shard."""
    model: ModelSource | None = None
    training_step: "TrainingStep | None" = None
    validation: "Mapping[str, OwnData]" = field(default_factory=dict)
    """By name, for the sites that bring held-out images of their own."""

    @property
    def identities(self) -> list[str]:
        """Identifies each site's data, which a resumed run must be given again."""
        is_renamed = list(named(list(self.sites.values()))) != list(self.sites)
        held = {name: f" --validation {identity(data)}" for name, data in self.validation.items()}
        return [
            (f"{name}: {identity(site)}" if is_renamed else identity(site)) + held.get(name, "")
            for name, site in self.sites.items()
        ]

    @property
    def has_python_objects(self) -> bool:
        given = [*self.sites.values(), *self.validation.values(), self.model, self.training_step]
        return not all(isinstance(part, Path | str | None) for part in given)

    def names(self, settings: Settings) -> list[str]:
        return list(self.sites) or list(map(shard_name, range(settings.federation.clients)))

    def check_scoring(self, settings: Settings) -> None:
        """Raises if these clients cannot be scored as the settings say."""
        if settings.needs_validation and not self.validation:
            fix = "Give --validation for each --data, or add" if self.sites else "Add"
            raise InputError(
                "With scoring.folds: 1, the shares are measured on held-out images, and the "
                f"clients have none. {fix} --set evaluation.holdout=0.2, or --set "
                "scoring.folds=3."
            )
        names = self.names(settings)
        if misfits := list(notes_on_owners(names, settings.scoring.owners)):
            raise InputError(
                f"scoring.owners does not fit the clients, which are {listed(names, 10)}. "
                f"{' '.join(map(sentence, misfits))} Correct it, with each name exactly as here."
            )

    def options(
        self, state: State, data_root: Path | None, address: Address, device: str, parent: Path
    ) -> list[ClientOptions]:
        settings = state.settings
        names = self.names(settings)
        model = settings.model if self.model is None else self.model
        return [
            ClientOptions(
                coordinator=Destination(address),
                name=name,
                data=self.sites.get(name),
                validation=self.validation.get(name),
                data_root=data_root,
                # The user who runs the coordinator already holds all of this data.
                share_samples=True,
                share_models=True,
                max_epsilon=state.charter.plan.epsilon,
                model=model if is_factory(settings.model) else None,
                training_step=self.training_step,
                device=device,
                state=parent / str(index + 1),
                keeps_copies=len(names) <= _MOST_WITH_COPIES,
            )
            for index, name in enumerate(names)
        ]

    def check_data_is_unchanged(self, state: State, run: Path) -> None:
        """Raises if a site's data has changed since its client joined.

        The coordinator would refuse such a client too, but with advice for `fedgant join`.
        """
        from fedgant.client.local_data import SiteData, open_validation
        from fedgant.common.data.own import open_site

        plan = state.charter.plan
        # The coordinator of a private run has no hash, and each client checks by its own record.
        joined = set() if plan.privacy.epsilon else state.clients.keys()
        for name in sorted(self.sites.keys() & joined):
            data, held = self.sites[name], self.validation.get(name)
            # Its notes have been logged once already.
            with logs.sent_to():
                site = SiteData(
                    data, open_site(data, plan.images), plan, open_validation(held, plan)
                )
            if site.fingerprint != state.clients[name].fingerprint:
                changed = title(data) if held is None else f"{title(data)} or {title(held)}"
                raise InputError(
                    f"{changed} has changed since the run in {run} began. Restore "
                    "it to resume the run, or start a new one with --out NEW_FOLDER."
                )
