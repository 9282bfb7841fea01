"""Masks: the key streams of AES-256 in counter mode, added to whole numbers that wrap around."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

_PIECE_BYTES = 1 << 17
"""Small enough to stay in the processor's cache while each mask is added."""
_ZEROS = memoryview(bytes(_PIECE_BYTES))
_BLOCK_BYTES = 16


@dataclass(frozen=True)
class Mask:
    key: bytes = field(repr=False)
    is_added: bool
    """Of two clients that share a mask, one adds it and the other subtracts it."""

    def inverse(self) -> "Mask":
        return Mask(self.key, not self.is_added)


def apply_masks(values: NDArray[Any], number: int, masks: Sequence[Mask]) -> None:
    """Masks a flat array in place. Each `number` has its own part of the key streams."""
    counter = modes.CTR(number.to_bytes(8, "big") + bytes(8))
    ciphers = [Cipher(algorithms.AES(mask.key), counter).encryptor() for mask in masks]
    # `update_into` asks for a block of spare room.
    room = bytearray(min(values.nbytes, _PIECE_BYTES) + _BLOCK_BYTES)
    length = _PIECE_BYTES // values.itemsize
    for start in range(0, len(values), length):
        piece = values[start : start + length]
        zeros, stream = _ZEROS[: piece.nbytes], np.frombuffer(room, values.dtype, len(piece))
        for mask, cipher in zip(masks, ciphers, strict=True):
            cipher.update_into(zeros, room)
            (np.add if mask.is_added else np.subtract)(piece, stream, out=piece)
