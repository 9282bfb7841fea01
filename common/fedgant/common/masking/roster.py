"""A round's roster of clients and keys, and what is signed and derived from it.

The protocol is that of Bonawitz et al., "Practical secure aggregation for privacy-preserving
machine learning" (2017), in its form for an active adversary.
"""

import hashlib
import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedgant.common.masking.streams import Mask
from fedgant.proto import coordinator_pb2 as pb

KEY_BYTES = 32
SEALED_BYTES = 12 + 2 * KEY_BYTES + 16
"""A nonce, a share of each of two secrets, and a tag."""


def digest(purpose: str, *parts: object) -> bytes:
    """A hash that no other purpose or list of parts has."""
    text = json.dumps([f"fedgant secure aggregation 1: {purpose}", *parts], default=bytes.hex)
    return hashlib.sha256(text.encode()).digest()


def derive(secret: bytes, context: bytes) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=context).derive(secret)


def public_key(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def agree(private: bytes, public: bytes) -> bytes:
    own = X25519PrivateKey.from_private_bytes(private)
    return own.exchange(X25519PublicKey.from_public_bytes(public))


def seed_hash(seed: bytes) -> bytes:
    return digest("seed", seed)


def keys_digest(keys: pb.MaskingKeys) -> bytes:
    """What a client signs of its keys."""
    parts = keys.basis, keys.signing_key, keys.sealing_key, keys.mask_key, keys.seed_hash
    return digest("keys", keys.name, *parts, keys.samples)


def is_signed(keys: pb.MaskingKeys, message: bytes, signature: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(keys.signing_key).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


def are_sound(keys: pb.MaskingKeys) -> bool:
    """Whether the keys are signed, and any client can agree on a secret with them."""
    try:
        for key in (keys.sealing_key, keys.mask_key):
            agree(bytes(KEY_BYTES), key)
    except ValueError:
        return False
    has_hashes = len(keys.basis) == len(keys.seed_hash) == KEY_BYTES
    return has_hashes and is_signed(keys, keys_digest(keys), keys.signature)


def read_answer(file: Path) -> pb.MaskingAnswer:
    return pb.MaskingAnswer.FromString(file.read_bytes())


class Roster:
    """All that is derived from it depends on all of it.

    So clients that were shown different rosters cannot open each other's shares, and those that
    were told of different `sharers`, the members whose shares arrived, have no mask in common.
    """

    def __init__(self, message: pb.Roster) -> None:
        self.message = message
        self.members = {keys.name: keys for keys in message.members}
        self.threshold = message.threshold
        self._weights = dict(zip(self.members, message.weights, strict=True))
        listed = [keys_digest(keys) for keys in message.members]
        self.digest = digest("roster", listed, [*map(float.hex, message.weights)], self.threshold)

    @classmethod
    def of(
        cls, keys: Sequence[pb.MaskingKeys], weights: Sequence[float], threshold: int
    ) -> "Roster":
        return cls(pb.Roster(members=keys, weights=weights, threshold=threshold))

    def weight_of(self, names: Collection[str]) -> float:
        """As a part of all members' weight."""
        return math.fsum(self._weights[name] for name in names) / math.fsum(self._weights.values())

    def place_of(self, name: str) -> int:
        """The number of the shares that this member holds, from 1."""
        return list(self.members).index(name) + 1

    def own_mask(self, name: str, seed: bytes) -> Mask:
        return Mask(derive(seed, digest("own mask", self.digest, name)), True)

    def pair_mask(self, name: str, mask_key: bytes, other: str, sharers: Collection[str]) -> Mask:
        """The mask that `name`, whose private key this is, has in common with `other`."""
        context = digest("pair mask", self.digest, sorted(sharers), sorted([name, other]))
        return Mask(derive(agree(mask_key, self.members[other].mask_key), context), name < other)

    def survivors_digest(self, sharers: Collection[str], survivors: Collection[str]) -> bytes:
        """What a client signs of who is in the sum."""
        return digest("survivors", self.digest, sorted(sharers), sorted(survivors))

    def are_signed(self, message: bytes, signatures: Mapping[str, bytes]) -> bool:
        return all(is_signed(self.members[name], message, signatures[name]) for name in signatures)
