"""Listing a store's segments and their stored outcomes, without the stage declarations."""

from collections.abc import Sequence

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import Outcome
from splatlabel.common.storage import keys
from splatlabel.common.storage.store import Store


def list_segments(store: Store) -> list[str]:
    return list(store.list_sizes(keys.SEGMENTS))


def read_stored_outcomes(store: Store, segments: Sequence[str]) -> dict[str, Outcome]:
    """Return the outcome of each segment that has an `outcome.json`. An unreadable one counts as a failure."""
    outcome_keys = [keys.get_record_key(segment, "outcome") for segment in segments]
    outcomes = {}
    for segment, key, content in zip(segments, outcome_keys, store.read_many(outcome_keys), strict=True):
        try:
            if outcome := Outcome.parse(content, store.get_url(key)):
                outcomes[segment] = outcome
        except InputError as error:
            outcomes[segment] = Outcome(status="failed", stage="ingest", reason=str(error))
    return outcomes


def make_not_a_store_error(uri: str) -> InputError:
    return InputError(f"{uri}: no segment is recorded there", "give the --out of `splatlabel run` or `submit`")
