"""Which segments have labels that a correction of their source has superseded.

The records share one directory, so that a reader or a catalog finds all of them with a single listing.
"""

from collections.abc import Mapping

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import Record
from splatlabel.common.storage import keys
from splatlabel.common.storage.store import Store


class Supersession(Record):
    """Why a segment's labels are withheld by default. A segment to which neither reason applies has no record."""

    successor: str = ""
    """The segment that replaced this one, after an edit that changed the segment id."""
    original_segment: str = ""
    """The version of the capture whose id decides the dataset split of `successor`."""
    outdated_content_key: str = ""
    """After an edit that retained the segment id, and until new labels are published: the `Source.content_key` of the
    published labels."""

    @property
    def description(self) -> str:
        """Completes "<segment> is ..."."""
        if self.successor:
            return f"superseded by {self.successor}"
        return "not yet relabelled since its source changed (see `splatlabel status`)"


def read_supersession(store: Store, segment: str) -> Supersession:
    """Return the segment's record, which is empty if its labels are not superseded."""
    key = keys.get_supersession_key(segment)
    return Supersession.parse(store.read(key), store.get_url(key)) or Supersession()


def update_supersession(store: Store, segment: str, **fields: str) -> None:
    """Set `fields` in the segment's record, and delete the record if no reason remains."""
    stored = read_supersession(store, segment)
    updated = stored.model_copy(update=fields)
    if updated == stored:
        return
    if updated.successor or updated.outdated_content_key:
        updated.write(store, keys.get_supersession_key(segment))
    else:
        store.remove(keys.get_supersession_key(segment))


def list_superseded_segments(store: Store) -> list[str]:
    return [name.removesuffix(".json") for name in store.list_sizes(keys.SUPERSEDED) if name.endswith(".json")]


def read_supersessions(store: Store) -> dict[str, Supersession]:
    """Return every record, by segment id."""
    segments = list_superseded_segments(store)
    record_keys = [keys.get_supersession_key(segment) for segment in segments]
    records = map(Supersession.parse, store.read_many(record_keys), map(store.get_url, record_keys))
    return {segment: record for segment, record in zip(segments, records, strict=True) if record}


def get_successors(supersessions: Mapping[str, Supersession]) -> dict[str, str]:
    """Return the successor of each segment that has one."""
    return {segment: record.successor for segment, record in supersessions.items() if record.successor}


def get_original_segments(supersessions: Mapping[str, Supersession]) -> dict[str, str]:
    """Return, for every version of each corrected capture, the segment id that decides its dataset split."""
    return {
        version: record.original_segment
        for segment, record in supersessions.items()
        if record.successor
        for version in (segment, record.successor)
    }


def make_missing_segment_error(store: Store, segment: str, location: str) -> InputError:
    """Return the error for a requested `segment` that was not discovered at `location`."""
    cause = f"segment {segment} is not in {location}"
    if successor := read_supersession(store, segment).successor:
        return InputError(f"{cause}: it is superseded by {successor}", "name that segment instead")
    return InputError(cause, "check the id")
