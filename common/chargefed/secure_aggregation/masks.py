"""Fixed-point encoding modulo 2⁶⁴, and the masks of Bonawitz et al. (CCS 2017).

Member i sends  x_i + self_i + Σ_{j>i} pair_ij − Σ_{j<i} pair_ij.  The pairwise masks cancel in the
sum over the whole list, and are never revealed. The self masks hide that sum until every member has
revealed its seed.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

type Residues = NDArray[np.uint64]

RESIDUE_DTYPE = np.dtype("<u8")
SEED_BYTES = 32
FIXED_POINT_SCALE = 2.0**20
MAX_MAGNITUDE = 2.0**38  # Sixteen encoded values then sum to at most 2⁶².


def encode_fixed_point(values: NDArray[np.float64]) -> Residues:
    """Flatten and encode the finite `values`, which saturate at MAX_MAGNITUDE."""
    scaled = values.ravel().clip(-MAX_MAGNITUDE, MAX_MAGNITUDE) * FIXED_POINT_SCALE
    return np.rint(scaled).astype(np.int64).view(np.uint64)


def decode_fixed_point(residues: Residues) -> NDArray[np.float64]:
    return residues.view(np.int64) / FIXED_POINT_SCALE


def apply_masks(
    residues: Residues,
    private_key: X25519PrivateKey,
    public_keys: Sequence[bytes],
    seed: bytes,
    list_digest: bytes,
) -> Residues:
    """Add the self mask, and one pairwise mask for each other member of `public_keys`."""
    own_index = public_keys.index(private_key.public_key().public_bytes_raw())
    masked = residues + _expand_mask(seed, b"self" + list_digest, len(residues))
    for index, public_key in enumerate(public_keys):
        if index != own_index:
            secret = private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
            mask = _expand_mask(secret, b"pair" + list_digest, len(residues))
            masked = masked + mask if index > own_index else masked - mask
    return masked


def remove_self_masks(masked_sum: Residues, seeds: Iterable[bytes], list_digest: bytes) -> Residues:
    for seed in seeds:
        masked_sum = masked_sum - _expand_mask(seed, b"self" + list_digest, len(masked_sum))
    return masked_sum


def is_valid_public_key(public_key: bytes, private_key: X25519PrivateKey) -> bool:
    """False for a point of low order, whose shared secret would be known to everyone."""
    try:
        private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
    except ValueError:
        return False
    return True


def _expand_mask(secret: bytes, context: bytes, length: int) -> Residues:
    # Each key encrypts one stream, so the counter can start at zero.
    key = HKDF(SHA256(), 32, salt=None, info=b"chargefed/v1/mask/" + context).derive(secret)
    encryptor = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(encryptor.update(bytes(RESIDUE_DTYPE.itemsize * length)), RESIDUE_DTYPE)
