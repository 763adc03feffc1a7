"""Every random draw of a run comes from a key: the seed, and a path to the place that draws."""

import hashlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Key:
    """An address in a run's randomness, such as `Key(seed).at(step, slot, "crop")`. It has no state."""

    seed: int
    path: str = ""

    def at(self, *parts: int | str) -> "Key":
        return Key(self.seed, self.path + "".join(f"/{part}" for part in parts))

    def rng(self) -> np.random.Generator:
        """A generator that always starts at the same place, independent of every other key's."""
        digest = hashlib.blake2b(f"{self.seed}{self.path}".encode(), digest_size=16).digest()
        return np.random.Generator(np.random.PCG64(int.from_bytes(digest, "little")))
