"""Records and tables for `superchip chips` and `superchip models`."""

from reports.records import Document, Record
from reports.terminal import console, facts, figure, table
from topologies.chip import Chip
from topologies.documents import dotted
from topologies.units import format_bytes


class ChipList(Document):
    FORMAT = "superchip.chips/1"

    chips: list[Chip]


class ModelSummary(Record):
    name: str
    also: list[str]
    """Other ids of the same shape."""
    family: str
    layers: int
    parameters: int
    active_parameters: int
    matrix_parameters: int
    """In the layers' matrices: no norms, biases, convolutions, embeddings or head."""
    matrix_bytes: int
    weights: str
    weights_bytes: int
    kv: str
    kv_bytes_per_token: int
    max_model_len: int
    tp_sizes: list[int]
    smallest_plan: str | None
    smallest_plan_gpus: int | None


class ModelList(Document):
    FORMAT = "superchip.models/1"

    chip: str
    models: list[ModelSummary]


def show_chips(record: ChipList, *, detailed: bool) -> None:
    terminal = console()
    if not detailed:
        header = ("Chip", "GPUs", "HBM", "TB/s", "BF16", "FP8", "FP4", "NVLink", "Network", "Host")
        terminal.print(table(header, map(_chip_row, record.chips), left=(0, 9)))
        terminal.print("\nFor one GPU: dense TFLOP/s, and links in GB/s each way.")
        return
    for chip in record.chips:
        terminal.print(facts([(chip.name, chip.description)]), "")
        fields = dotted(chip.model_dump(exclude={"name", "description", "sources"}))
        rows = (
            (key, _spelt(value), chip.sources.get(key, ""))
            for key, value in fields.items()
            if not isinstance(value, dict)
        )
        terminal.print(table(("Field", "Value", "Source"), rows, left=(0, 2)))


def _spelt(value: object) -> str:
    return f"{value:,.10g}" if isinstance(value, float) else str(value)


def _chip_row(chip: Chip) -> tuple[str, ...]:
    gpu, link = chip.gpu, chip.host_link
    return (
        chip.name,
        str(chip.gpus),
        format_bytes(gpu.hbm_bytes),
        f"{gpu.hbm_gb_per_s / 1000:.2f}",
        *map(figure, (gpu.bf16_tflops, gpu.fp8_tflops, gpu.fp4_tflops)),
        f"{chip.nvlink.gb_per_s:g}" if chip.nvlink.domain_gpus > 1 else "-",
        f"{chip.network.gb_per_s:g}",
        f"{link.gb_per_s / link.gpus:g} {link.name}",
    )


def show_models(record: ModelList, *, detailed: bool) -> None:
    terminal = console()
    if not detailed:
        header = ("Model", "Params", "Active", "Weights", "KV/token", f"Smallest on {record.chip}")
        rows = (
            (
                *(m.name, _billions(m.parameters), _billions(m.active_parameters), m.weights),
                *(format_bytes(m.kv_bytes_per_token), m.smallest_plan or "none"),
            )
            for m in record.models
        )
        terminal.print(table(header, rows, left=(0, 5)))
        return
    for m in record.models:
        fitting = f"{m.smallest_plan} ({m.smallest_plan_gpus} x {record.chip} GPU)"
        lines = [
            ("Model", ", ".join([m.name, *m.also])),
            ("Family", f"{m.family}, {m.layers} layers, up to {m.max_model_len:,} tokens"),
            ("Parameters", f"{m.parameters:,}, of which a token uses {m.active_parameters:,}"),
            ("Weights", f"{format_bytes(m.weights_bytes)} in {m.weights}"),
            (
                "In layers",
                f"matrices of {m.matrix_parameters:,} parameters, {m.matrix_bytes:,} bytes",
            ),
            ("KV cache", f"{m.kv_bytes_per_token:,} bytes a token in {m.kv}"),
            ("Legal tp", ", ".join(map(str, m.tp_sizes))),
            ("Smallest", fitting if m.smallest_plan else f"no plan fits {record.chip}"),
        ]
        terminal.print(facts(lines))


def _billions(count: int) -> str:
    return f"{figure(count / 1e9)}B"
