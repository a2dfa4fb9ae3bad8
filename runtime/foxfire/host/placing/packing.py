"""Decides whether a placed model gets the packed form that skips its padding."""

from collections.abc import Sequence

from foxfire.backends.compiled import CompiledBackend
from foxfire.backends.protocol import Assessment
from foxfire.errors import FoxfireError
from foxfire.host.devices.device import DeviceManager
from foxfire.host.placing.filling import Partition
from foxfire.host.placing.pieces import Cutter
from foxfire.passes.packing import PackedForm, with_packed_form
from foxfire.report import Support
from foxfire.values import HOST_MEMORY

# The packed form has a few small constants of its own.
_SPARE_BYTES = 1 << 16


def packed_form(cutter: Cutter, partitions: Sequence[Partition]) -> PackedForm | None:
    """Only if it changes nothing that the report says: no more is emulated, and no weight is held twice."""
    if len(partitions) != 1 or not all(map(_can_pack, partitions[0].devices)):
        return None
    piece = partitions[0].piece
    try:
        form = with_packed_form(piece.function)
    except FoxfireError:  # A model within the limits may pass them with its packed form.
        return None
    if form is None:
        return None
    for device in partitions[0].devices:
        alone, both = cutter.assess(piece, device), device.backend.assess(form.function)
        if both.weight_bytes > alone.weight_bytes + _SPARE_BYTES or not _not_native(both) <= _not_native(alone):
            return None
    return form


def _can_pack(device: DeviceManager) -> bool:
    """The interpreter is the reference for the others, and another runtime lacks the operator."""
    return isinstance(device.backend, CompiledBackend) and device.memory is HOST_MEMORY


def _not_native(assessment: Assessment) -> set[tuple[str, Support]]:
    verdicts = assessment.verdicts.items()
    return {(node.op_type, each.support) for node, each in verdicts if each.support is not Support.NATIVE}
