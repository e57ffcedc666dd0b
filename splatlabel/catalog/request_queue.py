"""The protocol by which a client requests that `splatlabel serve` register segments of its store.

A request is a table in the catalog, which the server overwrites with its response, so no second port is needed.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

import pyarrow as pa
from rerun.catalog import CatalogClient

from splatlabel.catalog.layer_files import MissingLayersError
from splatlabel.catalog.sync import SegmentErrors
from splatlabel.common.errors import InputError, SplatlabelError, TransientError

type RequestHandler = Callable[[list[str], bool], SegmentErrors]
"""Takes a request's segments and its `evict_others`."""

# The table names contain no dot, which a query would parse as a separator.
_STORE_TABLE = "splatlabel_store"
_REQUEST_TABLE_PREFIX = "splatlabel_request_"
_REQUEST_SCHEMA = pa.schema(
    {"segment": pa.string(), "insist": pa.bool_(), "answer": pa.string(), "message": pa.string()}
)
"""The client fills `segment` and `insist` (its `evict_others`), and the server `answer` (a status) and `message`."""
_SUCCESS_STATUS = "done"
_ERROR_TYPES_BY_STATUS: dict[str, type[SplatlabelError]] = {
    "incomplete": MissingLayersError,
    "later": TransientError,
    "refused": InputError,
}
_RESPONSE_TIMEOUT_S = 1800  # the server may first have to finish its startup, or other downloads
_RESPONSE_RETENTION_S = 300
_POLL_INTERVAL_S = 0.2


class RequestQueue:
    """The server's side of the protocol."""

    def __init__(self, client: CatalogClient, store_uri: str) -> None:
        self._client = client
        self._response_times_s: dict[str, float] = {}
        """By request table, on the monotonic clock."""
        client.create_table(_STORE_TABLE, pa.schema({"uri": pa.string()})).append(uri=[store_uri])

    def process_requests(self, handle_request: RequestHandler) -> None:
        """Respond to each new request, and delete the responses that no client has collected in time."""
        table_names = [name for name in self._client.table_names() if name.startswith(_REQUEST_TABLE_PREFIX)]
        self._response_times_s = {
            name: time_s for name, time_s in self._response_times_s.items() if name in table_names
        }
        for table_name in table_names:
            with suppress(LookupError):  # the client has deleted the table
                if table_name not in self._response_times_s:
                    self._process_request(table_name, handle_request)
                elif time.monotonic() - self._response_times_s[table_name] > _RESPONSE_RETENTION_S:
                    self._client.get_table(table_name).delete()

    def _process_request(self, table_name: str, handle_request: RequestHandler) -> None:
        table = self._client.get_table(table_name)
        if not (rows := table.reader().to_arrow_table().to_pylist()):
            return
        self._response_times_s[table_name] = time.monotonic()  # a request whose handler raises is not repeated
        errors = handle_request([row["segment"] for row in rows], rows[0]["insist"])
        response_rows = [row | _encode_response(errors.get(row["segment"])) for row in rows]
        table.overwrite(pa.RecordBatch.from_pylist(response_rows, _REQUEST_SCHEMA))
        self._response_times_s[table_name] = time.monotonic()


def get_served_store_uri(client: CatalogClient) -> str | None:
    """Return the URI of the catalog's store, or None if the catalog is not `splatlabel serve`."""
    if _STORE_TABLE not in client.table_names():
        return None
    return "".join(client.get_table(_STORE_TABLE).reader().to_arrow_table()["uri"].to_pylist())


def request_registration(client: CatalogClient, segments: Sequence[str], *, evict_others: bool) -> SegmentErrors:
    """Send a request for `segments`, and wait for the response."""
    table = client.create_table(_REQUEST_TABLE_PREFIX + uuid.uuid4().hex, _REQUEST_SCHEMA)
    deadline_s = time.monotonic() + _RESPONSE_TIMEOUT_S
    request_rows = [{"segment": segment, "insist": evict_others} for segment in segments]
    table.append(pa.RecordBatch.from_pylist(request_rows, _REQUEST_SCHEMA))
    while not (rows := table.reader().to_arrow_table().to_pylist())[0]["answer"]:
        if time.monotonic() > deadline_s:
            raise TransientError(
                f"{client.url}: no response within {_RESPONSE_TIMEOUT_S // 60} minutes", "see the server's log"
            )
        time.sleep(_POLL_INTERVAL_S)
    table.delete()
    return {
        row["segment"]: _ERROR_TYPES_BY_STATUS[row["answer"]](row["message"])
        for row in rows
        if row["answer"] != _SUCCESS_STATUS
    }


def _encode_response(error: SplatlabelError | None) -> dict[str, str]:
    if error is None:
        return {"answer": _SUCCESS_STATUS}
    statuses = (status for status, error_type in _ERROR_TYPES_BY_STATUS.items() if isinstance(error, error_type))
    return {"answer": next(statuses, "refused"), "message": str(error)}
