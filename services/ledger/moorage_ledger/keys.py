"""Turns any text into a key that Postgres can index."""

from functools import lru_cache
from hashlib import blake2b
from uuid import UUID

import msgspec

# An index entry holds about 2,700 bytes, and a name of 1,024 characters can have 4,096.
_KEPT_BYTES = 256


def key_of(text: str) -> bytes:
    """The text itself if it is short, and otherwise its start and a hash, which is longer than any short key."""
    encoded = text.encode()
    if len(encoded) <= _KEPT_BYTES:
        return encoded
    return encoded[:_KEPT_BYTES] + blake2b(encoded, digest_size=16).digest()


@lru_cache(maxsize=16_384)
def account_id(queue: str, submitter: str, flavor: str, unfunded: bool = False, cluster: str = "") -> UUID:
    """`unfunded` and `cluster` count only where they are set. Stored accounts have these ids, so do not change it."""
    names = (queue, submitter, flavor, *((unfunded, cluster) if cluster else (True,) if unfunded else ()))
    return UUID(bytes=blake2b(msgspec.msgpack.encode(names), digest_size=16).digest())
