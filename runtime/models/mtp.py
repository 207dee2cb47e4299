"""A model's multi-token-prediction layer, as a small model of its own."""

from runtime.graph.graph import Block, Graph
from runtime.graph.tensors import Value, whole
from runtime.models.builder import Builder
from runtime.models.catalog import Model


def mtp_graph(model: Model, graph: Graph) -> Graph:
    """One more layer like the last, between the model's own embedding and head. Before it, a
    token's embedding and the last hidden state are normed and projected together."""
    b = Builder(model.config)
    pair = b.norm("mtp_norm", Value("pair", whole(2 * model.config.hidden)), "mtp.norm")
    b.linear("mtp_proj", pair, "mtp", eh_proj=b.hidden.axis)
    last = max(graph.body, key=lambda block: block.layers[-1])
    return Graph(graph.first, (Block((*b.ops, *last.ops), (0,)),), graph.last)
