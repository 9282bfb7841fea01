"""The clients of `fedgant run`: their names, their data and their folders."""

from collections.abc import Sequence
from pathlib import Path

from fedgant.client.options import ClientOptions
from fedgant.common.data.own import open_site, site_name
from fedgant.common.dialling import Destination
from fedgant.common.errors import InputError
from fedgant.common.model_names import is_factory
from fedgant.common.names import shard_name, unused_name
from fedgant.common.network import Address
from fedgant.server.logic.state import State


def client_options(
    state: State,
    data_root: Path | None,
    sites: Sequence[Path],
    address: Address,
    device: str,
    parent: Path,
) -> list[ClientOptions]:
    """Names are given here and not by order of arrival, because the seeds derive from them."""
    model = state.settings.model
    names: dict[str, None] = {}
    for index in range(state.settings.federation.clients):
        names[unused_name(site_name(sites[index]) if sites else shard_name(index), names)] = None
    return [
        ClientOptions(
            coordinator=Destination(address),
            name=name,
            data=sites[index] if sites else None,
            data_root=data_root,
            # The user who runs the coordinator already holds all of this data.
            share_samples=True,
            max_epsilon=state.charter.plan.epsilon,
            model=model if is_factory(model) else None,
            device=device,
            state=parent / str(index + 1),
        )
        for index, name in enumerate(names)
    ]


def check_data_is_unchanged(state: State, clients: Sequence[ClientOptions], run: Path) -> None:
    """The coordinator would refuse such a client too, but with advice meant for `fedgant join`."""
    plan = state.charter.plan
    for options in clients:
        if options.data and (earlier := state.clients.get(options.name or "")):
            images = open_site(options.data, plan.images).load()
            if images.fingerprint(plan.run_id) != earlier.fingerprint:
                raise InputError(
                    f"{options.data} has changed since the run in {run} began. Restore it to "
                    "resume the run, or start a new one with --out NEW_FOLDER."
                )
