"""Storage outages, full disks, corrupt files and concurrent workers."""

import asyncio
import os
import signal
import threading
import time
from urllib.parse import urlsplit

import pytest

from splatlabel.config.stages import STAGES
from tests.support.fault_injection import NO_NAMESPACES_EXIT_CODE, FullDisk, Worker, run_to_completion

STAGES_WITH_OUTPUT = [
    name for name in STAGES if name != "normals"
]  # `normals` writes no file with the `offline` preset


class FaultyProxy:
    """A TCP proxy to the tests' MinIO. After uploading `remaining_bytes`, it calls `on_limit` and disconnects."""

    def __init__(self, endpoint, remaining_bytes, on_limit):
        self.remaining_bytes = remaining_bytes
        self._on_limit = on_limit
        self._target = urlsplit(endpoint)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        server = asyncio.run_coroutine_threadsafe(
            asyncio.start_server(self._handle_connection, "127.0.0.1", 0), self._loop
        )
        self.endpoint = f"http://127.0.0.1:{server.result().sockets[0].getsockname()[1]}"

    async def _handle_connection(self, reader, writer):
        target_reader, target_writer = await asyncio.open_connection(self._target.hostname, self._target.port)
        await asyncio.gather(
            self._forward_stream(reader, target_writer, is_upload=True),
            self._forward_stream(target_reader, writer, is_upload=False),
            return_exceptions=True,
        )

    async def _forward_stream(self, reader, writer, *, is_upload):
        try:
            while self.remaining_bytes > 0 and (data := await reader.read(16384)):
                self.remaining_bytes -= len(data) if is_upload else 0
                if self.remaining_bytes <= 0:
                    self._on_limit()
                else:
                    writer.write(data)
        finally:
            if self.remaining_bytes <= 0:
                writer.transport.abort()
            else:
                writer.close()


def get_output_bytes(scenario, stage):
    return sum(file["size"] for file in scenario.get_expected_output(stage).read_record(stage)["files"].values())


@pytest.mark.parametrize("stage", ["select", "publish"])
@pytest.mark.parametrize("fault", ["outage", "kill"])
def test_interrupted_s3_upload_loses_no_data(scenario, stage, fault, s3, rng, tmp_path):
    key = f"bucket/{fault}-{stage}"
    workers = []
    s3.upload(scenario.snapshots[stage], key)

    def kill_worker():
        if fault == "kill" and workers[0].process.is_alive():
            os.kill(workers[0].process.pid, signal.SIGKILL)

    proxy = FaultyProxy(
        s3.aws_variables["AWS_ENDPOINT_URL"], rng.uniform(0.3, 0.9) * get_output_bytes(scenario, stage), kill_worker
    )
    environment = s3.environment | {"AWS_ENDPOINT_URL": proxy.endpoint, "AWS_MAX_ATTEMPTS": "1"}
    workers.append(Worker(tmp_path, *scenario.build_command(f"s3://{key}", stage), environment=environment))
    assert workers[0].wait() == (75 if fault == "outage" else -signal.SIGKILL), workers[0].log
    assert "Traceback" not in workers[0].log
    assert s3.secret_key not in workers[0].log
    scenario.assert_no_data_loss(s3.download(key, tmp_path / "during"))
    proxy.remaining_bytes = float("inf")
    assert Worker(tmp_path, *scenario.build_command(f"s3://{key}"), environment=environment).wait() == 0
    scenario.assert_labels_match_reference(s3.download(key, tmp_path / "after"))


@pytest.mark.parametrize("stage", STAGES_WITH_OUTPUT)
@pytest.mark.parametrize("full_disk", ["scratch", "store"])
def test_full_disk_is_transient_and_loses_no_data(scenario, stage, full_disk, rng, tmp_path):
    output = scenario.restore_store(stage, tmp_path)
    max_file_bytes = max(
        file["size"] for file in scenario.get_expected_output(stage).read_record(stage)["files"].values()
    )
    fault = FullDisk(max(1, int(rng.uniform(0.1, 0.8) * max_file_bytes)), output.root if full_disk == "store" else None)
    worker = Worker(tmp_path, *scenario.build_command(output.root, stage), fault=fault)
    if worker.wait() == NO_NAMESPACES_EXIT_CODE:
        pytest.skip("unprivileged mount namespaces are unavailable")
    assert worker.wait() == 75, worker.log
    assert "Traceback" not in worker.log
    assert "free some space" in worker.log
    if full_disk == "store":
        output = type(output)(worker.directory / "after", output.segment)
    scenario.assert_no_data_loss(output.root)
    run_to_completion(scenario.build_command(output.root, stage))
    scenario.assert_stage_matches_reference(output, stage)


@pytest.mark.parametrize("stage", ["depth", "fuse", "fit", "render", "evaluate", "publish"])
@pytest.mark.parametrize("damage", ["flipped", "missing"])
def test_corrupt_intermediate_is_rebuilt(scenario, stage, damage, rng, tmp_path):
    output = scenario.restore_store(stage, tmp_path)
    upstream = STAGES[stage].upstream[-1]
    path = output.get_file_path(upstream, rng.choice(sorted(output.read_record(upstream)["files"])))
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(content)
    run_to_completion(scenario.build_command(output.root))
    scenario.assert_labels_match_reference(output.root)


@pytest.mark.parametrize("stage", STAGES)
def test_concurrent_workers_commit_one_valid_result(scenario, stage, tmp_path):
    output = scenario.restore_store(stage, tmp_path)
    workers = [Worker(tmp_path, *scenario.build_command(output.root, stage)) for _ in range(2)]
    while any(worker.process.is_alive() for worker in workers):
        scenario.assert_no_data_loss(output.root)
        time.sleep(0.2)
    assert [worker.wait() for worker in workers] == [0, 0], [worker.log for worker in workers]
    run_to_completion(scenario.build_command(output.root, stage))
    scenario.assert_stage_matches_reference(output, stage)
