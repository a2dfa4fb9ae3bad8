"""The client of a Foxfire server's ONNXIFI service. `foxfire_client.aio` has the same for asyncio.

docs/onnxifi.md is the reference. The modules whose names start with an underscore are private.
"""

from foxfire.descriptors import Descriptor, Quantization, Result, SharedMemory
from foxfire.errors import FoxfireError, Status
from foxfire.state import Carried
from foxfire_client._blocking import Client, Event, Graph, Sequence

__all__ = [
    "Carried",
    "Client",
    "Descriptor",
    "Event",
    "FoxfireError",
    "Graph",
    "Quantization",
    "Result",
    "Sequence",
    "SharedMemory",
    "Status",
]
