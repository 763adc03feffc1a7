"""What we use of tensorboardX, which left alone would load any PyTorch that is installed, and its CUDA libraries."""

import sys

_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
try:
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.summary import scalar
finally:
    if _hidden:
        del sys.modules["torch"]

__all__ = ["Event", "EventsWriter", "scalar"]
