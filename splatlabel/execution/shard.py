"""Partitioning scans among independent commands, such as the tasks of a Slurm array."""

import re
from dataclasses import dataclass

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import hash_json


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    @staticmethod
    def parse(text: str) -> "Shard":
        match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
        if match is None or int(match[1]) >= int(match[2]):
            raise InputError(f"{text!r} is not a shard", "write it as i/n with i from 0 to n - 1, such as 0/8")
        return Shard(int(match[1]), int(match[2]))

    def __contains__(self, segment: str) -> bool:
        """Only the id decides, so commands that find different scans still agree on the shard of each."""
        return int(hash_json(segment), 16) % self.count == self.index
