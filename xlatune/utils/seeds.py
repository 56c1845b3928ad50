"""Every random choice is a function of the run's seed and a name, so none depends on the hardware."""

import hashlib


def derive_seed(seed: int, *names: object) -> int:
    """63 bits, the same in every process and version of Python."""
    digest = hashlib.sha256("/".join(map(str, (seed, *names))).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
