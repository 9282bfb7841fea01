"""Every random draw derives from the run's seed and its purpose, so no draw depends on another."""

import hashlib
import json


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 32-bit seed, which is all that torch's CPU generator and NumPy's RandomState use."""
    return int.from_bytes(hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()[:4])
