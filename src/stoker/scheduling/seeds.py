"""The arithmetic of per-sample seeds."""

from __future__ import annotations

import hashlib

_RANK_BITS = 20
_RANK_MASK = (1 << _RANK_BITS) - 1
_WORD = 0xFFFFFFFF


def epoch_seed(base_seed: int, epoch: int, rank: int, ranks: int) -> int:
    digest = hashlib.blake2b(f"{base_seed}/{epoch}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") << _RANK_BITS | ranks) << _RANK_BITS | rank


def seed_for(seed: int, number: int) -> int:
    """96 bits, of which the lowest 32 differ for every number and rank of an epoch.

    torch's generator uses only those 32, so hashing alone would give some samples of a large
    epoch the same stream. Each rank has its own residue, whatever base seeds the ranks drew.
    """
    rank = seed & _RANK_MASK
    ranks = seed >> _RANK_BITS & _RANK_MASK
    key = seed >> 2 * _RANK_BITS
    word = (key + number) % ((1 << 32) // ranks) * ranks + rank
    # A one-to-one scramble, as neighbouring seeds give Mersenne Twisters that start alike.
    word = (word ^ word >> 16) * 0x7FEB352D & _WORD
    word = (word ^ word >> 15) * 0x846CA68B & _WORD
    return key << 32 | (word ^ word >> 16)


def sample_number(offset: int) -> int:
    return 2 * offset


def collate_number(first_offset: int) -> int:
    return 2 * first_offset + 1
