"""What a client trains on and holds out, and what the coordinator makes of the same data."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedgant.client.local_data import LeasedData, SiteData, open_validation
from fedgant.client.options import ClientOptions
from fedgant.common.config.loader import load_settings
from fedgant.common.data.images import group_numbers
from fedgant.common.data.own import open_site
from fedgant.common.errors import InputError
from fedgant.common.wire.channel import Destination
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.startup.preparation import prepare
from support.clients import take_part
from support.clinics import CLINIC, clinic_arrays, write_clinic, write_clinic_table
from support.wire import coordinator

HOLDOUT = {"evaluation.holdout": 0.25}
HERE = ClientOptions(Destination.parse("127.0.0.1:50051"), data_root=Path())


def prepared(changes=(), sites=(), **options):
    settings = load_settings(None, defaults=CLINIC | dict(changes))
    return prepare(settings, sites, torch.device("cpu"), **options)


def site_data(path, plan, validation=None):
    return SiteData(path, open_site(path, plan.images), plan, open_validation(validation, plan))


def test_the_fingerprint_is_the_datas_own_unless_images_are_held_out():
    site, plan = write_clinic("north.npz"), prepared().plan
    whole = site_data(site, plan)
    assert whole.held_out is None
    assert whole.fingerprint == open_site(site, plan.images).load().fingerprint(plan.run_id)
    others = [write_clinic(f"{skip}.npz", common=2, rare=1, skip=skip) for skip in (100, 120)]
    assert len({site_data(site, plan, other).fingerprint for other in [None, *others]}) == 3


def test_validation_takes_the_place_of_the_holdout_and_picks_its_rows():
    table = write_clinic_table("north.csv", marks=("train", "train", "val", "test"), common=22)
    site = site_data(table, prepared(HOLDOUT).plan, validation=table)
    assert (site.images.histogram(2), site.held_out.histogram(2)) == ([36, 6], [15, 3])
    chosen = open_validation(table, prepared().plan)[1].groups
    marked = [line for line in table.read_text().splitlines() if line.endswith(",val")]
    assert set(chosen) == set(group_numbers([line.split(",")[2] for line in marked]))


def test_an_npz_gives_its_validation_arrays_before_its_test_arrays():
    sizes = {"train": (0, 8), "val": (40, 2), "test": (60, 3)}
    parts = {part: clinic_arrays(common=n, rare=1, skip=skip) for part, (skip, n) in sizes.items()}
    np.savez("all.npz", **{f"{k}_{part}": v for part in parts for k, v in parts[part].items()})
    site = site_data(Path("all.npz"), prepared().plan, validation=Path("all.npz"))
    assert (len(site.images), len(site.held_out)) == (27, 9)


def test_validation_needs_data_of_ones_own():
    with pytest.raises(InputError, match="--validation goes with --data"):
        ClientOptions(HERE.coordinator, validation=Path("held"))


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "label-noise", "feature-noise"])
def test_the_coordinator_counts_what_each_shard_trains_on(partition):
    write_clinic("all.npz", common=40, rare=8)
    changes = {"data.train": "all.npz", "data.partition": partition, "federation.clients": 2}
    preparation = prepared(HOLDOUT | changes)
    leased, seats = LeasedData(preparation.plan, HERE), [pb.JoinResponse(shard=n) for n in (0, 1)]
    parts = [*map(leased.load, seats), *map(leased.load_held_out, seats)]
    assert preparation.shard_sizes == tuple(map(len, parts[:2]))
    assert sum(map(len, parts)) == 144 == 3 * sum(len(part.groups.unique()) for part in parts)


def test_only_data_with_groups_needs_a_client_that_keeps_them_whole():
    write_clinic("views.npz")
    write_clinic("single.npz", common=60, views=1)
    plans = [prepared({"data.train": name}).plan for name in ("views.npz", "single.npz")]
    assert ["whole_groups" in json.loads(p.to_wire())["sharding"] for p in plans] == [True, False]


def test_a_copy_with_other_groups_is_refused():
    plan = prepared({"data.train": str(write_clinic("all.npz", rare=0))}).plan
    np.savez("all.npz", **clinic_arrays(rare=0) | {"groups": np.arange(72) // 2})
    with pytest.raises(InputError, match="differs from the coordinator's"):
        LeasedData(plan, HERE)


@pytest.mark.parametrize("is_split", [False, True])
def test_test_images_that_are_trained_on_are_warned_of(is_split, logged):
    site, test = write_clinic("north.npz"), clinic_arrays(common=3, rare=0, skip=100)
    changes = {"data.test": "test.npz"} | ({"data.train": "north.npz"} if is_split else {})
    np.savez("test.npz", **test)
    prepared(changes, [] if is_split else [site])
    assert not logged
    test["groups"][0], test["x"][8] = "secret-0-5", clinic_arrays()["x"][0]
    np.savez("test.npz", **test)
    prepared(changes, [] if is_split else [site])
    assert "4 of the 9 images of data.test are among the training images of north.npz" in logged[0]


def test_held_out_images_that_another_site_trains_on_are_warned_of(logged):
    sites = [write_clinic("north.npz"), write_clinic("south.npz", skip=80)]
    prepared(HOLDOUT, sites)
    assert not logged
    prepared(HOLDOUT, sites, validation=[write_clinic("held.npz", common=2, rare=0, skip=80), None])
    assert "of the 6 held-out images of north.npz" in logged[0]


def test_nothing_of_a_held_out_patient_is_counted_or_shared():
    site = write_clinic("north.npz")
    changes = {"federation.clients": 1, "scoring.evidence": "samples", "audition.epochs": 1}
    with coordinator(CLINIC | HOLDOUT | changes) as served:
        # Of all 84 images, the sample batch would have 10.
        take_part(served.address, data=site, share_samples=True, max_samples=7)
        state = served.folder.store.load()
        client, split = state.clients["north"], site_data(site, state.charter.plan)
        shared = load_file(served.folder.blobs.path(client.evidence))["x"]
    assert (client.samples, client.histogram) == (63, (54, 9))
    assert all((split.images.x == image).flatten(1).all(1).any() for image in shared)


def test_the_coordinator_warns_of_a_site_or_a_shard_with_too_few_groups_for_a_batch(logged):
    prepared(sites=[write_clinic("north.npz", common=1, rare=1, views=16)])
    write_clinic("all.npz", common=2, rare=0, views=16)
    prepared({"data.train": "all.npz", "federation.clients": 2})
    assert "of north.npz are in 2 groups" in logged[0]
    assert "of shard-1 are in 1 group" in logged[1]


@pytest.mark.parametrize(
    ("patients", "changes"),
    [
        ((1, 1), {"federation.clients": 2}),
        ((2, 2), {"federation.clients": 5}),
        ((2, 2), {"federation.clients": 2, "data.limit": 19}),
    ],
)
def test_too_few_groups_for_the_shards_are_split_as_if_there_were_none(patients, changes, logged):
    changes |= {"data.train": "all.npz"}
    arrays = clinic_arrays(*patients, views=20)
    np.savez("all.npz", x=arrays["x"], y=arrays["y"])
    without = prepared(changes).plan.sharding
    np.savez("all.npz", **arrays)
    assert prepared(changes).plan.sharding == without
    assert "so it is split image by image" in logged[0]
    with pytest.raises(InputError):
        prepared(changes | HOLDOUT)
