"""A short name for a value, which is the same in every process."""

import hashlib

import msgspec


def digest_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted", enc_hook=repr)).hexdigest()[:16]
