"""The client of a Foxfire server's ONNXIFI service. `foxfire_client.aio` has the same for asyncio.

docs/onnxifi.md is the reference. The modules whose names start with an underscore are private.
"""

from foxfire.descriptors import Descriptor, Quantization, Result, SharedMemory
from foxfire.errors import FoxfireError, Status
from foxfire_client._blocking import Client, Event, Graph

__all__ = ["Client", "Descriptor", "Event", "FoxfireError", "Graph", "Quantization", "Result", "SharedMemory", "Status"]
