"""Random number sources for a station's privacy noise and batch sampling."""

import os
from abc import ABC, abstractmethod

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray


class NoiseSource(ABC):
    """All samples derive from `generate_words`, so simulations and stations share this code."""

    @abstractmethod
    def generate_words(self, count: int) -> NDArray[np.uint64]:
        """Return `count` uniform 64-bit integers."""

    def sample_uniform(self, count: int) -> NDArray[np.float64]:
        """Sample uniformly from [0, 1), with 53 bits of precision."""
        mantissas = self.generate_words(count) >> np.uint64(11)
        return mantissas.view(np.int64).astype(np.float64) * 2.0**-53

    def sample_normal(self, count: int) -> NDArray[np.float64]:
        """Sample the standard normal distribution with the Box-Muller transform."""
        radial, angular = self.sample_uniform(count + count % 2).reshape(2, -1)
        radius = np.sqrt(-2 * np.log(1 - radial))
        # float32 sine and cosine are ten times faster. The float64 radius preserves the tails.
        angle = (2 * np.pi * angular).astype(np.float32)
        return np.concatenate((radius * np.cos(angle), radius * np.sin(angle)))[:count]

    def sample_indices(self, population: int, count: int) -> NDArray[np.intp]:
        """Return the first `count` entries of successive permutations of `range(population)`."""
        epochs = -(-count // population)
        keys = self.generate_words(epochs * population).reshape(epochs, population)
        if count < population:
            smallest = np.argpartition(keys[0], count)[:count]
            return smallest[np.argsort(keys[0, smallest])]
        return np.argsort(keys, axis=1).ravel()[:count]


class SecureNoise(NoiseSource):
    """AES-256 in counter mode, with a new key from the operating system for each call.

    It is stateless, so a copied, forked or restored station never repeats its noise.
    """

    def generate_words(self, count: int) -> NDArray[np.uint64]:
        stream = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()
        return np.frombuffer(stream.update(bytes(8 * count)), dtype=np.uint64)


class SeededNoise(NoiseSource):
    """Deterministic, and therefore insecure: for simulations, tests and benchmarks only."""

    def __init__(self, seed: int | tuple[int, ...] | list[int]):
        self._bit_generator = np.random.PCG64(seed)

    def generate_words(self, count: int) -> NDArray[np.uint64]:
        return self._bit_generator.random_raw(count)
