from pathlib import Path

import pytest

from fedgant.common.files import sha256
from fedgant.server.storage.blobs import Blobs


@pytest.fixture
def blobs():
    blobs = Blobs(Path("files"))
    blobs.prepare()
    return blobs


def test_a_file_is_named_by_its_hash_and_only_needed_ones_stay(blobs):
    needed, spent = blobs.put(b"needed"), blobs.put([b"sp", b"ent"])
    assert (blobs.path(spent).read_bytes(), spent) == (b"spent", sha256(b"spent"))
    blobs.prune({needed})
    assert list(Path("files").iterdir()) == [blobs.path(needed)]


def test_an_upload_that_is_not_kept_leaves_nothing(blobs):
    with blobs.incoming() as file:
        file.write(b"cut short")
    assert list(Path("files").iterdir()) == []
