"""What a coordinator signs, as one line of ASCII. docs/signatures.md gives its bytes."""

import base64
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from fedgant.common.documents.amendment import Amendment
from fedgant.common.documents.spending import Spending
from fedgant.common.errors import FedgantError
from fedgant.common.files import sha256

_AS_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")
_MAX_LINE_BYTES = 4096
_PREFIX = "fedgant-statement-1"
"""Keeps a signature from being taken for one of anything else."""
_LINE = re.compile(
    r"(?P<key>MCowBQYDK2VwAyEA[\w+/]{43}=) (?P<signature>[\w+/]{86}==) "
    rf"(?P<text>{_PREFIX} run=(?P<run>[\w.~%-]+) terms=(?P<terms>[0-9a-f]{{64}}) "
    r"kind=(?P<kind>[a-z-]+) client=(?P<client>[\w.~%-]*) round=(?P<round>\d{1,10}) "
    r"part=(?P<part>\d{1,10}) sha256=(?P<sha256>(?:[0-9a-f]{64})?))",
    re.ASCII,
)
_WORDS = {
    "terms": "the terms",
    "report": "the report",
    "amendment": "amendment {part}",
    "images": "the number of images of {client}",
    "budget": "the privacy budget of {client}",
    "class-counts": "the class counts of {client}",
    "evidence": "the sample batch or summary of {client}",
    "audition": "the audition of {client}",
    "diff": "the diff of {client} in round {round}",
    "audition-test": "the test by {client} of its audition model",
    "test": "the test by {client} of the model of round {round}",
    "final-test": "the test by {client} of the final model",
    "solo": "the solo model of {client} for fold {part}",
    "bundle-diffs": "the diffs of {client} in round {round} of bundle {part}",
    "bundle-report": "the report of {client} on bundle {part}",
}


class BadSignatureError(FedgantError):
    """A line is no statement, or is not signed by the key that it names."""


@dataclass(frozen=True)
class Subject:
    """What a statement is about."""

    kind: str
    client: str = ""
    round: int = 0
    part: int = 0
    """The fold, the bundle or the amendment, from 1."""

    @classmethod
    def of_diff(cls, client: str, number: int) -> Self:
        return cls("diff" if number else "audition", client, number)

    @classmethod
    def of_test(cls, client: str, number: int, is_final: bool) -> Self:
        kind = "final-test" if is_final else "test"
        return cls(kind if number else "audition-test", client, number)

    @classmethod
    def of_retraining(cls, client: str, task: str, fold: int, bundle: int, number: int) -> Self:
        if task == "SOLO":
            return cls("solo", client, part=fold + 1)
        if task == "TEST":
            return cls("bundle-report", client, part=bundle)
        return cls("bundle-diffs", client, number, bundle)

    @property
    def is_known(self) -> bool:
        """A later release may sign other kinds."""
        return self.kind in _WORDS

    def __str__(self) -> str:
        return _WORDS.get(self.kind, "something of the kind {kind}").format(**vars(self))


TERMS, REPORT = Subject("terms"), Subject("report")


@dataclass(frozen=True)
class Statement:
    """That the coordinator of a run has stored something with this hash."""

    run_id: str
    terms_sha256: str
    subject: Subject
    sha256: str
    """Empty for a test that it found unusable."""

    @property
    def text(self) -> str:
        subject = self.subject
        return (
            f"{_PREFIX} run={quote(self.run_id, safe='')} terms={self.terms_sha256} "
            f"kind={subject.kind} client={quote(subject.client, safe='')} round={subject.round} "
            f"part={subject.part} sha256={self.sha256}"
        )

    def signed_by(self, key: Ed25519PrivateKey) -> str:
        """The line: the public key, the signature and the text. Signing again gives the same."""
        parts = _encoded(key.public_key()), key.sign(f"{self.text}\n".encode())
        return " ".join([*(base64.b64encode(part).decode() for part in parts), self.text])


@dataclass(frozen=True)
class Signed(Statement):
    """A statement whose signature has been checked."""

    key: str
    """The fingerprint of the key that signed it."""

    @classmethod
    def read(cls, line: str) -> Self:
        if len(line) > _MAX_LINE_BYTES or not (found := _LINE.fullmatch(line)):
            raise BadSignatureError("it is not a signed statement")
        try:
            encoded = base64.b64decode(found["key"], validate=True)
            key = Ed25519PublicKey.from_public_bytes(encoded[-32:])
            signature = base64.b64decode(found["signature"], validate=True)
            key.verify(signature, f"{found['text']}\n".encode())
        except (InvalidSignature, ValueError):
            raise BadSignatureError("its signature does not match its text") from None
        numbers = int(found["round"]), int(found["part"])
        subject = Subject(found["kind"], unquote(found["client"]), *numbers)
        run_id = unquote(found["run"])
        signed = cls(run_id, found["terms"], subject, found["sha256"], fingerprint_of(key))
        # A name is shown to people, and one with a line break could pass for a verdict.
        if signed.text != found["text"] or not (run_id + subject.client).isprintable():
            raise BadSignatureError("it is not written as a statement must be")
        return signed


def _encoded(key: Ed25519PublicKey) -> bytes:
    return key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


def fingerprint_of(key: Ed25519PublicKey) -> str:
    """It has no digits, since an older `verify` refuses a page with a figure that it lacks."""
    letters = hashlib.sha256(_encoded(key)).hexdigest()[:40].translate(_AS_LETTERS)
    return "-".join(re.findall(".....", letters))


def sha256_of_figures(figures: Iterable[float]) -> str:
    """For what is sent as numbers, and not as a file."""
    return sha256(",".join(map(str, figures)).encode())


def sha256_of_budget(spending: Spending) -> str:
    """Its fields are named here, since a new one must not change what an old run has signed."""
    return sha256_of_figures([spending.epsilon, spending.delta, spending.steps])


def sha256_of_amendment(amendment: Amendment) -> str:
    return sha256(f"{amendment.at} {amendment.describe()}".encode())


def read_report_signature(file: Path) -> Signed | None:
    """The statement in a report.sig, if there is such a file."""
    try:
        with file.open(encoding="ascii", errors="replace") as content:
            signed = Signed.read(content.read(_MAX_LINE_BYTES).removesuffix("\n"))
    except FileNotFoundError:
        return None
    if signed.subject != REPORT:
        raise BadSignatureError("it is not about a report")
    return signed
