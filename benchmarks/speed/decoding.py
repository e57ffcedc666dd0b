"""The benchmark's unit of time: decoding a scan's videos on all cores. Prints the seconds and the wide Mbit/s."""

import sys
import time
from pathlib import Path

from splatlabel.common.rrd import entities, video
from splatlabel.common.rrd.reader import LayerFile


def measure_decoding(corpus: Path, segment: str, camera: str) -> tuple[float, float]:
    """Return the decoding time in seconds and the bit rate in Mbit/s."""
    layer = LayerFile(corpus / f"video_{camera}/{segment}.rrd")
    blobs = layer.read_blobs(entities.get_video_entity(camera), "VideoStream:sample")
    packets = [blobs[row] for row in range(len(blobs))]
    start_s = time.monotonic()
    assert sum(1 for _ in video.decode_packets(packets)) == len(packets)
    return time.monotonic() - start_s, 8e3 * sum(map(len, packets)) / blobs.times_ns[-1]


def main(corpus: str, segment: str) -> None:
    wide_s, bitrate_mbit_s = measure_decoding(Path(corpus), segment, "wide")
    ultrawide_s, _ = measure_decoding(Path(corpus), segment, "ultrawide")
    print(wide_s + ultrawide_s, bitrate_mbit_s)


if __name__ == "__main__":
    main(*sys.argv[1:])
