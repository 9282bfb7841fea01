"""Every random draw derives from the run's seed and its purpose, so no draw depends on another."""

import hashlib
import json


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Derives the seed for one purpose from the run's seed.

    It has 32 bits, which is all that torch's CPU generator and NumPy's RandomState use.
    """
    return int.from_bytes(hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()[:4])
