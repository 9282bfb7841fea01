from pathlib import Path

import pytest

from fedgant.common.documents import receipt_file
from fedgant.common.documents.receipt import Receipt
from fedgant.common.documents.receipt_file import ReceiptWriter, load_receipt

FILE, LOG = Path("receipt.json"), Path("receipt.log")


@pytest.fixture(autouse=True)
def _no_wait_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


def grown(rounds):
    writer, receipt = ReceiptWriter(FILE), Receipt(run_id="r", name="é", terms="", terms_sha256="")
    for number in range(1, rounds + 1):
        receipt.sent[number] = [f"{number:064}"]
        writer.save(receipt)
        receipt.diffs_sha256[number] = f"{number:064}"
        receipt.signed.append(f"{number:0380}")
        writer.save(receipt)
    return writer, receipt


def test_the_bytes_written_grow_with_the_rounds_and_not_with_their_square(monkeypatch):
    monkeypatch.setattr(receipt_file, "_SHORT_BYTES", 0)
    wholes, write = [], receipt_file.write_atomically

    def counting(path, content, secret):
        wholes.append(len(content))
        write(path, content, secret)

    monkeypatch.setattr(receipt_file, "write_atomically", counting)
    writer, receipt = grown(500)
    assert load_receipt(FILE) == receipt != Receipt.model_validate_json(FILE.read_bytes())
    assert LOG.stat().st_mode & 0o777 == 0o600
    writer.close()
    assert sum(wholes) < 5 * FILE.stat().st_size
    assert Receipt.model_validate_json(FILE.read_bytes()) == receipt
    assert not LOG.exists()


def test_a_crash_loses_at_most_the_change_that_was_being_written():
    writer, receipt = grown(80)
    log = LOG.read_bytes()
    LOG.write_bytes(log[:-9])
    assert load_receipt(FILE).signed == receipt.signed[:-1]
    writer.close()
    LOG.write_bytes(log)
    assert load_receipt(FILE) == receipt


def test_a_field_that_loses_or_changes_a_part_is_saved_as_it_is():
    writer, receipt = grown(80)
    for change in (
        lambda: receipt.sent[3].append("again"),
        lambda: setattr(receipt, "class_weights", [1.0, 2.0]),
        lambda: setattr(receipt, "class_weights", [3.0, 2.0]),
        lambda: setattr(receipt, "class_weights", None),
        lambda: receipt.sent.pop(4),
    ):
        change()
        writer.save(receipt)
        assert load_receipt(FILE) == receipt


@pytest.mark.parametrize("change", [b"[]", b'{"sent": 3}', b'{"signed": 3}', b"{"])
def test_a_damaged_log_is_refused(change):
    grown(80)
    LOG.write_bytes(LOG.read_bytes()[:65] + change + b"\n")
    with pytest.raises(ValueError, match=r"no change|Expecting"):
        load_receipt(FILE)
