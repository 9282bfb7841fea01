"""Whatever a parser is given, it gives a result or one of our own errors."""

import contextlib
import io
import json
import sqlite3
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from fedgant.cli.output import views
from fedgant.client.state_folder import StateFolder
from fedgant.client.validation import read_plan, read_report
from fedgant.common import names
from fedgant.common.config.loader import by_key, load_settings
from fedgant.common.config.settings import Settings
from fedgant.common.data.own import open_own
from fedgant.common.documents.statement import (
    REPORT,
    BadSignatureError,
    Signed,
    read_report_signature,
)
from fedgant.common.errors import FedgantError
from fedgant.common.logs import log_line
from fedgant.common.models.devices import choose_device
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors.layout import Layout, UnusableError
from fedgant.common.tensors.state_dicts import encode
from fedgant.common.text import format_duration, parse_duration
from fedgant.common.wire.channel import Destination
from fedgant.common.wire.network import Address
from fedgant.common.wire.status import read_status
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.access.certificates import read_key_pair
from fedgant.server.access.invites import invite
from fedgant.server.access.signing import Signer
from fedgant.server.audit.receipts import read_receipt
from fedgant.server.service import validation
from fedgant.server.storage.folders import RunFolder
from fedgant.server.storage.invite_list import InviteList
from fedgant.server.storage.serve_command import ServeCommand
from support.impostor import PLAN
from support.spoiling import EFFORT, VALUES, messages, spoilt_bytes, spoilt_json, spoilt_tree
from support.states import closed, in_round_one, joined, opened, pushed

FILE = Path("file")
DEFAULTS = Settings().model_dump(mode="json")
TEXT = st.text(st.characters(exclude_categories=())) | st.text("0123456789:.[]smh-%/@e ")


def survives(read, inputs, allowed=FedgantError, examples=150):
    """`read` must also refuse something, or the inputs were no test of it."""
    refused = []

    @settings(max_examples=examples * EFFORT, suppress_health_check=list(HealthCheck))
    @given(inputs)
    def attempt(value):
        try:
            read(value)
        except allowed as error:
            refused.append(str(error))

    attempt()
    assert refused or not allowed
    assert all(refused)


def from_file(read):
    def write_and_read(content):
        FILE.unlink(missing_ok=True)
        FILE.write_bytes(content)
        return read(FILE)

    return write_and_read


def test_config_files():
    sound = yaml.safe_dump(DEFAULTS).encode()
    tutorial = {"model_name": "cnn", "no_models": 10, "type": "cifar", "k": 5, "lambda": 0.1}
    trees = (spoilt_tree(DEFAULTS) | spoilt_tree(tutorial)).map(lambda t: json.dumps(t).encode())
    marks = st.lists(
        st.sampled_from(
            [
                "seed",
                ": ",
                "&a ",
                "*a",
                "<<",
                "[",
                "]",
                "{",
                "}",
                "? ",
                "!!int ",
                "!!timestamp ",
                "!!binary ",
                "!!set ",
                "\n",
                " ",
                "-",
                "x",
            ]
        )
    )
    survives(
        from_file(load_settings),
        spoilt_bytes(sound) | trees | marks.map(lambda m: "".join(m).encode()),
        examples=400,
    )


def test_set_flags():
    keys = st.sampled_from([key for key, _ in by_key(DEFAULTS)]) | TEXT
    flags = st.builds("{}={}".format, keys, TEXT | VALUES.map(json.dumps)) | TEXT
    survives(lambda given: load_settings(None, given), st.lists(flags, max_size=2), examples=300)


def test_addresses():
    def parse(text):
        address = Address.parse(text)
        assert Address.parse(str(address)) == address

    survives(parse, TEXT)


def test_durations_names_and_devices():
    survives(lambda text: format_duration(parse_duration(text)), TEXT, ValueError)
    survives(names.check_name, TEXT)
    survives(choose_device, TEXT | TEXT.map("cuda:{}".format))


@given(st.none() | TEXT, TEXT)
def test_a_log_line_is_always_one_line(client, text):
    assert len(log_line(1, client, text).encode().decode().splitlines()) == 1


def test_invites_the_roster_and_the_keys():
    folder = RunFolder(Path("run"))
    invite(folder, "a", "client", Address("localhost", 7), Path("a.invite"), None)
    read = from_file(lambda file: Destination.parse(str(file)))
    survives(read, spoilt_json(Path("a.invite").read_bytes()))
    survives(
        from_file(lambda f: InviteList(f).valid()),
        spoilt_json(folder.invite_list.path.read_bytes()),
    )
    keys = spoilt_bytes(folder.server_key.read_bytes())
    survives(from_file(lambda file: read_key_pair(file, file)), keys)


def test_the_serving_note():
    ServeCommand(directory=".", arguments=("a",), listen="localhost:7").write(FILE)
    survives(from_file(ServeCommand.read), spoilt_json(FILE.read_bytes()), allowed=())


def test_what_a_client_is_told():
    survives(read_plan, spoilt_json(PLAN.to_wire().encode()))
    report = {"clients": [{"name": "a", "share": 0.5, "flags": ["f"]}], "notes": ["n"]}
    survives(lambda c: read_report(c).entry_of("a"), spoilt_json(json.dumps(report).encode()))


def test_a_status_from_the_network_is_shown_or_refused():
    def show(message):
        with contextlib.redirect_stdout(io.StringIO()):
            views.print_status(read_status(message))

    sound = {
        "phase": "done",
        "state": "done",
        "audition": "done",
        "name": "a",
        "run_id": "r",
        "round": 1,
    }
    training = messages(pb.RunStatus.DESCRIPTOR, sound | {"phase": "training"})
    survives(show, messages(pb.RunStatus.DESCRIPTOR, sound) | training)


def test_a_clients_own_files():
    state, task = StateFolder(Path("state"), "run"), pb.Task(round=1)
    with state.claimed():
        state.open_receipt("a", "terms")
        state.hold_unsent("a", task, [b"diff"], [1.0], 0.5)
    survives(from_file(read_receipt), spoilt_json(Path("state/receipt.json").read_bytes()))

    def find(content):
        Path("state/unsent.json").write_bytes(content)
        state.find_unsent("a", task)

    survives(find, spoilt_bytes(Path("state/unsent.json").read_bytes()), allowed=())


def spoilt_tensors(tensors):
    sound = encode(tensors)
    end = 8 + int.from_bytes(sound[:8], "little")

    def with_header(header):
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + sound[end:]

    return spoilt_bytes(sound) | spoilt_tree(json.loads(sound[8:end])).map(with_header)


def test_signed_statements():
    signer = Signer(Ed25519PrivateKey.from_private_bytes(bytes(32)), "run", "0" * 64)
    sound = Signed.read(line := signer.sign(REPORT, "1" * 64))

    def read(file):
        assert read_report_signature(file) == sound

    survives(from_file(read), spoilt_bytes(line.encode()), allowed=(BadSignatureError,))


def test_tensor_files():
    diff = {"w": torch.ones(2, 3), "count": torch.tensor(1)}
    check = from_file(lambda file: validation.check_diff(file, Layout(diff)))
    survives(check, spoilt_tensors(diff), UnusableError)
    survives(Layout(diff).read, spoilt_tensors(diff), UnusableError)
    batch = {"x": torch.zeros(2, 1, 4, 4, dtype=torch.uint8), "y": torch.arange(2)}
    spec = ImageSpec(classes=("a", "b", "c"), shape=(1, 4, 4))
    check = from_file(lambda file: validation.check_sample_batch(file, 2, spec, ()))
    survives(check, spoilt_tensors(batch), UnusableError)
    summary = {"sums": torch.ones(2, 16), "counts": torch.full([2], 8.0)}
    check = from_file(lambda file: validation.check_summary(file, Layout(summary), 2, 16))
    survives(check, spoilt_tensors(summary), UnusableError)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_files(save):
    save(content := io.BytesIO(), x=np.zeros((2, 4, 4), np.uint8), y=np.arange(2))
    read = from_file(lambda file: open_own(file, PLAN.images).load())
    survives(read, spoilt_bytes(content.getvalue()))


def test_parquet_files():
    Image.new("RGB", (5, 5)).save(picture := io.BytesIO(), "png")
    table = pa.table({"image": [{"bytes": picture.getvalue(), "path": "a"}] * 2, "label": [0, 1]})
    stated = {"info": {"features": {"label": {"names": PLAN.images.classes}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(stated)})
    pq.write_table(table, content := io.BytesIO())

    def read(spoilt):
        Path("site.parquet").write_bytes(spoilt)
        open_own(Path("site.parquet"), PLAN.images).load()

    survives(read, spoilt_bytes(content.getvalue()))


@pytest.mark.parametrize("kind", ["png", "jpeg", "tiff", "gif", "bmp"])
def test_image_files(kind):
    Image.new("RGB", (5, 5)).save(content := io.BytesIO(), kind)
    Path("site/bag").mkdir(parents=True)

    def read(spoilt):
        Path(f"site/bag/one.{kind}").write_bytes(spoilt)
        open_own(Path("site"), PLAN.images).load()

    survives(read, spoilt_bytes(content.getvalue()), examples=60)


def test_the_store():
    folder, state = RunFolder(Path("run")), in_round_one()
    with folder.claimed():
        folder.store.create(state.charter)
    history = [*map(joined, "ab"), opened("ab"), pushed("a", 1), *closed("m1")]
    rows = [event.model_dump(mode="json") for event in history]

    def load(spoilt):
        with contextlib.closing(sqlite3.connect(folder.store.path)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("DELETE FROM events")
            database.executemany(
                "INSERT INTO events (json) VALUES (?)", [[json.dumps(row)] for row in spoilt]
            )
        folder.store.load()

    survives(load, spoilt_tree(rows))
