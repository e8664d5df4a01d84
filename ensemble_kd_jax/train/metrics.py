"""A training run's metrics, as JSON lines and as TensorBoard events beside them."""

import json
import time
from pathlib import Path
from typing import Any

from tensorboardX.proto import event_pb2, summary_pb2
from tensorboardX.record_writer import RecordWriter

EVENTS_PREFIX = "events.out.tfevents"


class MetricsWriter:
    """A context manager. It keeps the first `size` bytes of an earlier attempt's lines; the rest are written again."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self.size = size

    def __enter__(self) -> None:
        with self._path.open("ab") as lines:
            self.size = lines.truncate(min(self.size, lines.tell()))
        for old_path in self._path.parent.glob(f"{EVENTS_PREFIX}.*"):
            old_path.unlink()
        self._events = RecordWriter(str(self._path.resolve().with_name(f"{EVENTS_PREFIX}.{time.time_ns()}")))
        for line in self._path.read_bytes().split(b"\n")[:-1]:
            self._write_event(json.loads(line))

    def __exit__(self, *_: object) -> None:
        self._events.close()

    def write_record(self, record: dict[str, Any]) -> None:
        with self._path.open("ab") as lines:
            self.size += lines.write(json.dumps(record).encode() + b"\n")
        self._write_event(record)

    def _write_event(self, record: dict[str, Any]) -> None:
        if "step" in record:
            names = sorted(record.keys() - {"event", "step", "seconds"})
            summary = summary_pb2.Summary(
                value=[{"tag": f"{record['event']}/{name}", "simple_value": record[name]} for name in names]
            )
            event = event_pb2.Event(wall_time=time.time(), step=record["step"], summary=summary)
            self._events.write(event.SerializeToString())
            self._events.flush()
