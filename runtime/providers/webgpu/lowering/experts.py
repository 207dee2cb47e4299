"""The mixture of experts: route, exchange, sort into jobs, multiply, sum."""

from runtime.graph.collectives import Combine, Dispatch
from runtime.graph.experts import Experts, Route
from runtime.providers.webgpu.dispatches import Reads
from runtime.providers.webgpu.lowering.matmul import choose_tile, multiply
from runtime.providers.webgpu.recorder import RESULTS, Recorder
from topologies.units import ceil_div, power_of_two

JOB_HEADER = 3
"""A job is its rank, its expert on that rank, its number of choices, and then those choices."""


def route(r: Recorder, op: Route) -> None:
    x = r[op.inputs[0]]
    y = r.output(op.outputs, x.copies)
    count, layers = x.layout.width, r.resources.routed_layers
    threads = min(count, 8 if r.cpu else 256)
    r.dispatch(
        "route",
        r.shape.rows * x.copies,
        {
            "x": x,
            "bias": r.weights.array(r.node, op.bias) if op.bias else None,
            "layer": r.weights.number(r.node, layers.index(r.node.layer)),
        },
        {"y": y, "results": RESULTS},
        iterations=(ceil_div(count, threads) + 4) * count,
        threads=threads,
        layers=len(layers),
        top_k=op.top_k,
        scoring=op.scoring,
        normalise=op.normalise,
        scale=op.scale,
        groups=op.groups,
        top_groups=op.top_groups,
    )


def dispatch(r: Recorder, op: Dispatch) -> None:
    x, routes = (r[value] for value in op.inputs)
    ranks = op.experts.shards
    y, inbox_routes = (r.output((value,), ranks) for value in op.outputs)
    r.each(
        "dispatch",
        ranks,
        max(y.layout.stride, inbox_routes.layout.stride) // 4,
        {"x": x, "routes": routes, "spans": r.weights.spans(r.node, op.experts)},
        {"y": y, "inbox_routes": inbox_routes},
        top_k=op.top_k,
        tp=r.resources.subgraph.tp,
    )


def combine(r: Recorder, op: Combine) -> None:
    x = r[op.inputs[0]]
    y = r.output(op.outputs, r.resources.subgraph.tp)
    columns = y.layout.stride // 4
    r.each("sum", y.copies, columns, {"x": x}, {"y": y}, scale=1.0, ranks=x.copies, by_turns=True)


def experts(r: Recorder, op: Experts) -> None:
    """A choice is one of a row's top k. Its results lie in the rank that holds its expert."""
    x, routes = (r[value] for value in op.inputs)
    gate, up, down = op.matrices
    ranks, sharers, local = op.experts.shards, op.ffn.shards, op.experts.most
    choices = r.shape.rows * op.top_k
    spans = r.weights.spans(r.node, op.experts)

    typical = power_of_two(ceil_div(choices, op.experts.count))
    # A GPU is filled by all the experts that wake. A CPU's tile suits the size of one.
    woken = 1 if r.cpu else min(choices, op.experts.count) * sharers
    down_tile = choose_tile(r, typical, op.ffn.width, woken * x.layout.width, large=False)
    # Both products work through the same jobs, so their tiles must have as many rows.
    typical = typical if down_tile.template == "matmul_shared" else down_tile.rows
    up_tile = choose_tile(r, typical, x.layout.width, woken * 2 * op.ffn.width, large=False)
    job_words = JOB_HEADER + up_tile.rows
    most_jobs = min(choices * sharers, choices * sharers // up_tile.rows + ranks * local)
    jobs = r.scratch("jobs", most_jobs + 1, job_words)
    shape = {"top_k": op.top_k, "job_words": job_words}

    r.dispatch(
        "expert_sort",
        ceil_div(ranks * local, 32),
        {"routes": routes, "spans": spans},
        {"jobs": jobs},
        iterations=r.shape.rows,
        threads=32,
        ranks=ranks,
        local=local,
        **shape,
    )
    inner = r.temporary("expert_inner", choices, sharers, op.ffn.width)
    outer = r.temporary("expert_outer", choices, sharers, x.layout.width)
    up_bias = r.weights.biases(r.node, op.biases[:2], gate.axes[2]) if op.biases else None
    down_bias = r.weights.biases(r.node, op.biases[2:], op.ffn) if op.biases else None
    multiply(
        r,
        up_tile,
        most_jobs,
        r.weights.matrices(r.node, (gate, up), gated=True),
        x,
        r.shape.rows,
        {"jobs": jobs, "bias": up_bias},
        inner,
        choices_per_row=op.top_k,
        gating=op.gating,
        scale=1.0,
        **shape,
    )
    windows = r.weights.matrices(r.node, (down,))
    reads: Reads = {"jobs": jobs, "bias": down_bias}
    multiply(
        r,
        down_tile,
        most_jobs,
        windows,
        inner,
        choices,
        reads,
        outer,
        choices_per_row=1,
        scale=1.0,
        **shape,
    )
    y = r.output(op.outputs, ranks)
    reads = {"x": outer, "routes": routes, "spans": spans}
    r.each("expert_sum", ranks, y.layout.stride // 4, reads, {"y": y, "jobs": jobs}, **shape)
