"""What Linux tells about this host in /sys. Everything here only reads."""

from __future__ import annotations

import os
import re
from pathlib import Path

from musasim.interface.pci import PciPlace

SYSFS = Path("/sys")
_BUS_ID = re.compile(r"(?:([0-9a-f]+):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-7])")
_HOST_BRIDGE = re.compile(r"pci[0-9a-f]+:[0-9a-f]+")


def pci_place(bus_id: str, sysfs: Path = SYSFS) -> PciPlace:
    """Where a PCI address sits. Empty if `bus_id` is none, as with a software device."""
    match = _BUS_ID.fullmatch(bus_id.lower())
    if not match:
        return PciPlace()
    domain, bus, device, function = (int(field or "0", 16) for field in match.groups())
    bus_id = f"{domain:04x}:{bus:02x}:{device:02x}.{function}"
    folder = Path(os.path.realpath(sysfs / "bus/pci/devices" / bus_id))
    bridges = tuple(
        name
        for name in folder.parent.parts
        if _HOST_BRIDGE.fullmatch(name) or _BUS_ID.fullmatch(name)
    )
    node = read_line(folder / "numa_node") or ""
    return PciPlace(bus_id, bridges, int(node) if node.isdecimal() else None)


def read_line(path: Path) -> str | None:
    """An attribute's text, or None if it is absent or unreadable."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None
