"""Putting the clients' secrets together from their shares, to find the masks left in a sum."""

from collections.abc import Callable, Collection, Iterator, Mapping

from Crypto.Protocol.SecretSharing import Shamir

from fedgant.common.masking.roster import Roster, public_key, seed_hash
from fedgant.common.masking.streams import Mask
from fedgant.common.tensors.layout import UnusableError
from fedgant.common.text import listed

Revealed = Mapping[str, Mapping[str, bytes]]
"""The shares that clients gave up: by holder, and then by the client whose secret it is."""


def cancelling_masks(
    roster: Roster, sharers: Collection[str], survivors: Collection[str], revealed: Revealed
) -> Iterator[Mask]:
    """Each survivor's own mask, and each that it shares with a client that dropped out."""
    for name in sorted(sharers):
        keys = roster.members[name]
        if name in survivors:
            seed = _secret_of(name, roster, revealed, seed_hash, keys.seed_hash)
            yield roster.own_mask(name, seed).inverse()
        else:
            key = _secret_of(name, roster, revealed, public_key, keys.mask_key)
            yield from (roster.pair_mask(name, key, other, sharers) for other in survivors)


def _secret_of(
    name: str, roster: Roster, revealed: Revealed, check: Callable[[bytes], bytes], expected: bytes
) -> bytes:
    """With a share to spare, it gets past any one that is wrong."""
    shares = [(roster.place_of(holder), revealed[holder][name]) for holder in sorted(revealed)]
    for start in range(len(shares) if len(shares) > roster.threshold else 1):
        secret = Shamir.combine((shares[start:] + shares[:start])[: roster.threshold])
        if check(secret) == expected:
            return secret
    raise UnusableError(
        f"the shares from {listed(sorted(revealed))} do not give the secret of {name}"
    )
