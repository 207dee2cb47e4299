"""Finding a Doppler emulation config in a file, and laying it over Doppler's stock values.

The stock figures are Doppler's (MIT). They only tell which fields a user has changed.
"""

from topologies.documents import Table, merged
from topologies.errors import SuperchipError
from topologies.units import GIB

DEFAULTS: Table = {
    "enabled": False,
    "targetChip": "gh200",
    "timingMode": "functional",
    "gpuSpec": {
        "name": "H200",
        "vramBytes": 144 * GIB,
        "hbmBandwidthBytesPerSec": 4.8e12,
        "fp16Tflops": 1979,
    },
    "cpuSpec": {
        "name": "Grace",
        "cores": 72,
        "memoryBytes": 480 * GIB,
        "memoryBandwidthBytesPerSec": 546e9,
    },
    "topology": {"gpuCount": 1, "gpusPerNode": 1, "nodeCount": 1, "cpuCount": 1},
    "nvlink": {"bandwidthBytesPerSec": 900e9, "latencyUs": 1.0},
    "nvlinkC2C": {"bandwidthBytesPerSec": 900e9, "latencyUs": 0.5, "coherent": True},
    "parallelism": {
        "tensorParallel": {"enabled": False, "degree": 1},
        "pipelineParallel": {"enabled": False, "stages": 1, "microBatches": 1},
        "dataParallel": {"enabled": False, "degree": 1},
        "expertParallel": {"enabled": False, "degree": 1},
    },
    "timingScaling": {"computeScale": 1.0, "memoryScale": 1.0, "nvlinkScale": 1.0},
    "opfsRootPath": "emulation",
    "maxActiveWorkingSetBytes": 4 * GIB,
    "statsEnabled": True,
    "logOperations": False,
}
_GB200: Table = {
    "gpuSpec": {
        "name": "B200",
        "vramBytes": 192 * GIB,
        "hbmBandwidthBytesPerSec": 8e12,
        "fp16Tflops": 4500,
        "fp8Tflops": 9000,
    },
    "topology": {"gpuCount": 8, "gpusPerNode": 8, "cpuCount": 2},
    "nvlink": {"bandwidthBytesPerSec": 1.8e12, "latencyUs": 0.8},
    "parallelism": {"tensorParallel": {"enabled": True, "degree": 8}},
}
_NVL72: Table = {
    "topology": {"gpuCount": 72, "nodeCount": 9, "cpuCount": 18},
    "parallelism": {"pipelineParallel": {"enabled": True, "stages": 9}},
}
PROFILES: dict[str, Table] = {
    "gh200": {},
    "gh200-nvl2": {
        "topology": {"gpuCount": 2, "gpusPerNode": 2, "cpuCount": 2},
        "parallelism": {"tensorParallel": {"enabled": True, "degree": 2}},
    },
    "gb200-8gpu": _GB200,
    "gb200-nvl72": merged(_GB200, _NVL72),
}


def find_overrides(document: Table) -> Table | None:
    """The config, whether bare, in a platform file or in a runtime profile."""
    holder = document.get("runtime", document)
    if isinstance(holder, dict) and "emulation" in holder:
        if not isinstance(holder["emulation"], dict):
            raise SuperchipError("emulation must be an object of named fields.")
        return holder["emulation"]
    return None if document.keys().isdisjoint([*DEFAULTS, "localResources"]) else document


def merge(overrides: Table | None) -> Table:
    """The defaults, then the profile of the chip that is named, then the overrides."""
    chip = (overrides or {}).get("targetChip")
    if chip is not None and not (isinstance(chip, str) and chip in PROFILES):
        raise SuperchipError(
            f"targetChip is {chip!r:.60}, and Doppler's chips are {', '.join(PROFILES)}. "
            "Give any other with --chip."
        )
    return merged(merged(DEFAULTS, PROFILES[chip or "gh200"]), overrides or {})
