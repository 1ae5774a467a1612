"""Metadata blocks and the files that they name."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from airflow_odf.datasets import codec
from airflow_odf.datasets.errors import InvalidBlock
from airflow_odf.datasets.identifiers import hash_bytes

# A metadata event in ODF's JSON spelling, such as {"kind": "SetInfo", "description": "..."}; see `codec`.
Event = dict[str, Any]

DATA_EVENTS = ("AddData", "ExecuteTransform")
MAX_BLOCK_SIZE = 16 * 2**20

_MANIFEST_KIND = 0x400000
# The only difference between the versions that can be read.
_TIME_ALIGNMENT = {2: 1, 3: 4}


@dataclass(frozen=True)
class DataSlice:
    """One Parquet file. It holds the offsets from ``start`` to ``end``, both inclusive."""

    logical_hash: str
    physical_hash: str
    start: int
    end: int
    size: int

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> DataSlice:
        interval = value["offsetInterval"]
        return cls(value["logicalHash"], value["physicalHash"], interval["start"], interval["end"], value["size"])

    def to_json(self) -> dict[str, Any]:
        return {
            "logicalHash": self.logical_hash,
            "physicalHash": self.physical_hash,
            "offsetInterval": {"start": self.start, "end": self.end},
            "size": self.size,
        }

    @property
    def key(self) -> str:
        return f"data/{self.physical_hash}"

    @property
    def num_records(self) -> int:
        return self.end - self.start + 1


@dataclass(frozen=True)
class Block:
    """A block, with the bytes that it is stored as. Copy those: encoding it again may give another hash."""

    hash: str
    system_time: int
    prev_hash: str | None
    sequence: int
    event: Event
    version: int
    data: bytes = field(repr=False)

    @classmethod
    def build(cls, event: Event, *, system_time: int, prev_hash: str | None, sequence: int, version: int = 3) -> Block:
        if version not in _TIME_ALIGNMENT:
            raise InvalidBlock(f"blocks cannot be written as version {version}; set [odf] block_version to 2 or 3")
        value = {"systemTime": system_time, "prevBlockHash": prev_hash, "sequenceNumber": sequence, "event": event}
        content = codec.encode("MetadataBlock", value, time_alignment=_TIME_ALIGNMENT[version])
        # Reading it back gives the event in canonical form, and proves that readers will accept it.
        return cls.decode(codec.encode("Manifest", {"kind": _MANIFEST_KIND, "version": version, "content": content}))

    @classmethod
    def decode(cls, data: bytes) -> Block:
        if len(data) > MAX_BLOCK_SIZE:
            raise InvalidBlock(f"a metadata block may have at most {MAX_BLOCK_SIZE:,} bytes, not {len(data):,}")
        manifest = codec.decode("Manifest", data)
        if manifest["kind"] != _MANIFEST_KIND:
            raise InvalidBlock(f"not a metadata block: its manifest is of kind {manifest['kind']:#x}")
        if manifest["version"] not in _TIME_ALIGNMENT:
            raise InvalidBlock(f"a block of version {manifest['version']} cannot be read; versions 2 and 3 can")
        value = codec.decode("MetadataBlock", manifest["content"])
        return cls(
            hash=hash_bytes(data),
            system_time=value["systemTime"],
            prev_hash=value.get("prevBlockHash"),
            sequence=value["sequenceNumber"],
            event=value["event"],
            version=manifest["version"],
            data=data,
        )

    @property
    def kind(self) -> str:
        return str(self.event["kind"])

    @property
    def key(self) -> str:
        return f"blocks/{self.hash}"

    @cached_property
    def slice(self) -> DataSlice | None:
        return DataSlice.from_json(self.event["newData"]) if "newData" in self.event else None

    @property
    def files(self) -> dict[str, int]:
        """The size of its slice and its checkpoint, by storage key."""
        return {
            f"{folder}/{file['physicalHash']}": file["size"]
            for folder, name in (("data", "newData"), ("checkpoints", "newCheckpoint"))
            if (file := self.event.get(name))
        }
