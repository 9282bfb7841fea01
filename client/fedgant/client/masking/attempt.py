"""One client's side of one masked round: its secrets, and its answer to each stage.

The coordinator may send anything. A stage can be repeated with the same request, and never with
another. Store the attempt after each, and only then send the answer.
"""

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from secrets import token_bytes

from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from pydantic import BaseModel, ConfigDict, Field

from fedgant.common.errors import FedgantError
from fedgant.common.masking import rules
from fedgant.common.masking.roster import (
    KEY_BYTES,
    SEALED_BYTES,
    Roster,
    agree,
    are_sound,
    derive,
    digest,
    keys_digest,
    public_key,
    seed_hash,
)
from fedgant.common.masking.streams import Mask
from fedgant.common.text import counted
from fedgant.proto import coordinator_pb2 as pb

_NONCE_BYTES = 12


class UnsafeRequestError(FedgantError):
    """The coordinator asks for what could show it a single diff."""

    def __init__(self, subject: str, problem: str) -> None:
        super().__init__(
            f"This client refuses the coordinator's {subject}: {problem}. Going on could let the "
            "coordinator read a single client's diff. Tell the run's operator and the other "
            "members."
        )


def _new_secret() -> bytes:
    return token_bytes(KEY_BYTES)


class Attempt(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", extra="forbid")

    name: str
    round: int
    model: str
    """The hash of the tensors that it trains from."""
    basis: bytes
    """The hash of all that the members must have in common: the run, round, model and settings."""
    samples: int
    """The number of images that this client stated when it joined."""
    signing_key: bytes = Field(default_factory=_new_secret, repr=False)
    sealing_key: bytes = Field(default_factory=_new_secret, repr=False)
    mask_key: bytes = Field(default_factory=_new_secret, repr=False)
    seed: bytes = Field(default_factory=_new_secret, repr=False)
    roster_message: bytes = b""
    sealed: dict[str, bytes] = {}
    """Its shares, by the member that can open each. One is for itself."""
    held: dict[str, bytes] = Field(default={}, repr=False)
    """Its two shares of each member that it masks with, and of itself."""
    diff: str = ""
    """The hash of the one diff that it masks, with its figures."""
    survivors: list[str] = []

    @cached_property
    def roster(self) -> Roster:
        return Roster(pb.Roster.FromString(self.roster_message))

    def for_a_new_roster(self) -> "Attempt":
        """Secrets that were split for one roster never serve another.

        To the members of the old one, this client has dropped out before its diff. They can give
        up its old mask key, which has hidden nothing.
        """
        if self.held:
            raise UnsafeRequestError("task", "it asks for keys after this client has masked")
        if not self.roster_message:
            return self
        return Attempt(**self.model_dump(include={"name", "round", "model", "basis", "samples"}))

    def keys(self, site_key: bytes | None = None) -> pb.MaskingKeys:
        """It signs with the site's own key if there is one, and otherwise with this round's."""
        signer = Ed25519PrivateKey.from_private_bytes(site_key or self.signing_key)
        keys = pb.MaskingKeys(
            name=self.name,
            basis=self.basis,
            signing_key=signer.public_key().public_bytes_raw(),
            sealing_key=public_key(self.sealing_key),
            mask_key=public_key(self.mask_key),
            seed_hash=seed_hash(self.seed),
            samples=self.samples,
        )
        keys.signature = signer.sign(keys_digest(keys))
        return keys

    def share(
        self, roster: pb.Roster, quorum: int, peers: Mapping[str, bytes] | None
    ) -> dict[str, bytes]:
        """Splits its mask key and its seed among the members."""
        if problem := self._problem_with(roster, quorum, peers):
            raise UnsafeRequestError("roster", problem)
        if not self.roster_message:
            self.roster_message = roster.SerializeToString()
            count = len(roster.members)
            of_key = dict(Shamir.split(roster.threshold, count, self.mask_key))
            of_seed = dict(Shamir.split(roster.threshold, count, self.seed))
            for other in self.roster.members:
                place, nonce = self.roster.place_of(other), token_bytes(_NONCE_BYTES)
                cipher = self._cipher(other, self.name, other)
                shares = of_key[place] + of_seed[place]
                self.sealed[other] = nonce + cipher.encrypt(nonce, shares, None)
        elif Roster(roster).digest != self.roster.digest:
            raise UnsafeRequestError("roster", "it is the second for this round")
        return {other: box for other, box in self.sealed.items() if other != self.name}

    def _problem_with(
        self, roster: pb.Roster, quorum: int, peers: Mapping[str, bytes] | None
    ) -> str | None:
        members = {keys.name: keys for keys in roster.members}
        if not len(members) == len(roster.members) == len(roster.weights):
            return "it does not list each client once, with a weight"
        samples = [keys.samples for keys in roster.members]
        if problem := rules.problem_with(roster.weights, samples, roster.threshold, quorum):
            return problem
        own = members.get(self.name)
        fresh = public_key(self.sealing_key), public_key(self.mask_key), seed_hash(self.seed)
        if not own or (own.sealing_key, own.mask_key, own.seed_hash) != fresh:
            return "it lacks this client's keys"
        if own.samples != self.samples:
            return "it has another number of images for this client"
        for name, keys in members.items():
            if peers is not None and name not in peers:
                return f"it has {name!r:.102}, which the --peers file does not list"
            if peers is not None and keys.signing_key != peers[name]:
                return f"{name!r:.102} has another key than in the --peers file"
            if not are_sound(keys):
                return f"the keys of {name!r:.102} are not properly signed"
            if keys.basis != self.basis:
                return f"{name!r:.102} was given another model, round or settings than this client"
        agreeing = {key for keys in members.values() for key in (keys.sealing_key, keys.mask_key)}
        return None if len(agreeing) == 2 * len(members) else "it has one key twice"

    def masks(self, sealed: Mapping[str, bytes], diff: str) -> list[Mask]:
        """Opens the others' shares. It masks with exactly those that have sent one."""
        if not self.sealed:
            raise UnsafeRequestError("task", "it asks for a masked diff before there is a roster")
        boxes = {**sealed, self.name: self.sealed[self.name]}
        self._check_enough("shares", [*boxes], self.roster.members.keys())
        held = {other: self._open(other, box) for other, box in boxes.items()}
        # Two uploads with the same own mask would give away their difference.
        if self.held and (held, diff) != (self.held, self.diff):
            raise UnsafeRequestError("shares", "this client has already masked with others")
        self.held, self.diff = held, diff
        others = (other for other in held if other != self.name)
        pairs = (self.roster.pair_mask(self.name, self.mask_key, other, held) for other in others)
        return [self.roster.own_mask(self.name, self.seed), *pairs]

    def filler(self) -> Mask:
        """Random numbers that are the same after a restart. The sealing key is never shared."""
        return Mask(derive(self.sealing_key, digest("filler")), True)

    def sign(self, survivors: Sequence[str], site_key: bytes | None = None) -> bytes:
        self._settle(survivors)
        message = self.roster.survivors_digest(self.held, survivors)
        # The site's key may have been made since.
        if self.roster.members[self.name].signing_key == self.keys().signing_key:
            site_key = None
        return Ed25519PrivateKey.from_private_bytes(site_key or self.signing_key).sign(message)

    def reveal(self, survivors: Sequence[str], signatures: Mapping[str, bytes]) -> dict[str, bytes]:
        """Its share of each survivor's seed, and of the mask key of each that dropped out."""
        self._settle(survivors)
        self._check_enough("signatures", [*signatures], {*survivors})
        message = self.roster.survivors_digest(self.held, survivors)
        if not self.roster.are_signed(message, signatures):
            raise UnsafeRequestError("signatures", "they are not all of this list of survivors")
        return {
            name: shares[KEY_BYTES:] if name in survivors else shares[:KEY_BYTES]
            for name, shares in self.held.items()
        }

    def _settle(self, survivors: Sequence[str]) -> None:
        subject = "list of survivors"
        if not self.held:
            raise UnsafeRequestError(subject, "it comes before this client has masked its diff")
        self._check_enough(subject, survivors, self.held.keys())
        if self.name not in survivors:
            raise UnsafeRequestError(subject, "it leaves this client out")
        if self.survivors and sorted(survivors) != self.survivors:
            raise UnsafeRequestError(subject, "it is the second for this round")
        self.survivors = sorted(survivors)

    def _check_enough(self, subject: str, names: Sequence[str], allowed: Set[str]) -> None:
        if not {*names} <= allowed or len({*names}) < len(names):
            raise UnsafeRequestError(subject, "a client is named twice, or has no place there")
        if len(names) < (threshold := self.roster.threshold):
            few = counted(len(names), "client")
            raise UnsafeRequestError(subject, f"that makes {few}, and the threshold is {threshold}")

    def _open(self, sender: str, box: bytes) -> bytes:
        if len(box) == SEALED_BYTES:
            with suppress(InvalidTag):
                cipher = self._cipher(sender, sender, self.name)
                return cipher.decrypt(box[:_NONCE_BYTES], box[_NONCE_BYTES:], None)
        raise UnsafeRequestError("shares", f"those of {sender!r:.102} are not for this roster")

    def _cipher(self, other: str, sender: str, holder: str) -> ChaCha20Poly1305:
        secret = agree(self.sealing_key, self.roster.members[other].sealing_key)
        context = digest("shares", self.roster.digest, sender, holder)
        return ChaCha20Poly1305(derive(secret, context))
