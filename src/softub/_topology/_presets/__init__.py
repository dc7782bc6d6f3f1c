"""Published SuperPoDs by name."""

from collections.abc import Sequence

from softub._base import InvalidScenario
from softub._topology._presets._mesh import ub_mesh
from softub._topology._presets._parts import Layout
from softub._topology._presets._planes import ATLAS_950, CLOUDMATRIX_384, switched

# Pods, then rows and columns of racks, then boards and the NPUs on each.
_MESHES = {
    "ub-mesh-64": (1, 1, 1, 8, 8),
    "ub-mesh-1024": (1, 4, 4, 8, 8),
    "ub-mesh-8192": (8, 4, 4, 8, 8),
}
_SWITCHED = {"cloudmatrix-384": CLOUDMATRIX_384, "atlas-950": ATLAS_950}
PRESETS = (*_MESHES, *_SWITCHED)


def preset(name: str, failed: Sequence[str] = ()) -> Layout:
    """Each NPU named in `failed` is unplugged, and its rank goes to the spare of its rack."""
    if name in _MESHES:
        return ub_mesh(name, _MESHES[name], failed)
    if name not in _SWITCHED:
        raise InvalidScenario(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    if failed:
        raise InvalidScenario(f"{name} has no spare NPUs to fail over to; use a ub-mesh preset")
    return switched(name, _SWITCHED[name])
