"""From Doppler's hardware fields to a chip file that extends our profile.

Doppler's stock figures are sparse peaks and two-way rates. So a field that is still stock keeps
our figure, a changed rate scales ours, and a changed topology, capacity or latency is as written.
"""

from math import gcd

from topologies.chip import Chip
from topologies.documents import Table, merged
from topologies.doppler.config import Emulation, Link, Topology
from topologies.errors import SuperchipError
from topologies.units import GB, MIB


def chip_changes(config: Emulation, ours: Chip) -> Table:
    """The fields in which the config's chip differs from the profile that it names."""
    stock = config.stock
    gpu, was = config.gpu_spec, stock.gpu_spec
    # Without a figure for fp8, Doppler doubles that for fp16.
    fp8 = (gpu.fp8_tflops or 2 * gpu.fp16_tflops, was.fp8_tflops or 2 * was.fp16_tflops)
    hbm = (gpu.hbm_bandwidth_bytes_per_sec, was.hbm_bandwidth_bytes_per_sec)
    cpu, stock_cpu = config.cpu_spec, stock.cpu_spec
    ram = (cpu.memory_bandwidth_bytes_per_sec, stock_cpu.memory_bandwidth_bytes_per_sec)
    c2c = config.nvlink_c2c
    fields = {
        "gpu": {
            "hbm_mib": _written(gpu.vram_bytes / MIB, was.vram_bytes / MIB),
            "hbm_gb_per_s": _scaled(ours.gpu.hbm_gb_per_s, *hbm),
            "bf16_tflops": _scaled(ours.gpu.bf16_tflops, gpu.fp16_tflops, was.fp16_tflops),
            "fp8_tflops": _scaled(ours.gpu.fp8_tflops, *fp8),
            "fp4_tflops": _scaled(ours.gpu.fp4_tflops, *fp8),
        },
        "host": {
            "memory_gb": _written(cpu.memory_bytes / GB, stock_cpu.memory_bytes / GB),
            "memory_gb_per_s": _scaled(ours.host.memory_gb_per_s, *ram),
        },
        "nvlink": _link(ours.nvlink.gb_per_s, config.nvlink, stock.nvlink),
        "host_link": _link(ours.host_link.gb_per_s, c2c, stock.nvlink_c2c)
        | {"coherent": _written(c2c.coherent, stock.nvlink_c2c.coherent)},
    }
    if config.topology != stock.topology:
        fields = merged(fields, _layout(config.topology, stock.topology, ours))
    return {name: part for name, part in merged({}, fields).items() if part}


def _written(value: float, stock: float) -> float | None:
    return None if value == stock else value


def _scaled(ours: float | None, value: float, stock: float) -> float | None:
    return None if value == stock or ours is None else ours * value / stock


def _link(our_rate: float, link: Link, stock: Link) -> Table:
    return {
        "gb_per_s": _scaled(our_rate, link.bandwidth_bytes_per_sec, stock.bandwidth_bytes_per_sec),
        "latency_us": _written(link.latency_us, stock.latency_us),
    }


def _layout(topology: Topology, stock: Topology, ours: Chip) -> Table:
    """A node is a tray and an NVLink domain, except in a rack, whose domain spans its nodes."""
    node = topology.gpus_per_node
    per_cpu = gcd(ours.host.gpus, node)
    if topology.cpu_count != stock.cpu_count:
        per_cpu, left = divmod(topology.gpu_count, topology.cpu_count)
        if left or node % per_cpu:
            raise SuperchipError(
                f"topology.cpuCount ({topology.cpu_count}) must divide gpuCount "
                f"({topology.gpu_count}) and be a multiple of nodeCount ({topology.node_count})."
            )
    rack = ours.nvlink.domain_gpus if stock.node_count > 1 else 0
    return {
        "gpus": topology.gpu_count,
        "tray": {"gpus": node},
        "host": {"gpus": per_cpu},
        "host_link": {"gpus": per_cpu},
        "nvlink": {"domain_gpus": min(max(rack // node, 1) * node, topology.gpu_count)},
    }
