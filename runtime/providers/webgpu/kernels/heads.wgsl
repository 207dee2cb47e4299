% extends "each.wgsl"
% block declarations
// Normalises and rotates heads, and puts them into y or the cache. `lanes` columns share a head.
% if "cache" in bound
% include "cache.wgsl"
% endif
{{ bind("y") }}
{{ bind("cache") }}
% for piece in pieces
% set n = loop.index0
{{ bind("x%d" % n) }}
{{ bind("gain%d" % n) }}

fn element{{ n }}(source: u32, i: u32) -> f32 {
    return x{{ n }}[source + i]{{ " * gain%d[i]" % n if piece.eps is not none }};
}

fn place{{ n }}(row: u32, copy: u32, head: u32, lane: u32) {
    let source = {{ piece.source.at("row") }} + head * {{ piece.size }}u;
    % if piece.cached
    let to = entry_at(row_pages(row), row_cache_row(row), copy, head);
    if to == ELSEWHERE || copy >= {{ entry.copies }}u { return; }
    % else
    let to = {{ y.at("row") }} + head * {{ piece.pitch }}u;
    % endif
    var factor = 1.0;
    % if piece.eps is not none
    var total = 0.0;
    for (var i = 0u; i < {{ piece.size }}u; i++) { total += x{{ n }}[source + i] * x{{ n }}[source + i]; }
    factor = 1.0 / sqrt(total / {{ piece.size }}f + {{ piece.eps }}f);
    % endif
    for (var i = lane; i < {{ piece.size }}u; i += {{ lanes }}u) {
        var value = element{{ n }}(source, i);
        % if piece.pairs
        if i < {{ 2 * piece.pairs }}u {
            % if piece.interleaved
            let pair = i / 2u;
            let partner = i ^ 1u;
            % else
            let pair = i % {{ piece.pairs }}u;
            let partner = (i + {{ piece.pairs }}u) % {{ 2 * piece.pairs }}u;
            % endif
            let angle = record_at(row) + {{ piece.angles }}u + pair;
            let sine = bitcast<f32>(step[angle + {{ piece.pairs }}u]);
            value = value * bitcast<f32>(step[angle])
                + element{{ n }}(source, partner) * select(sine, -sine, i < partner);
        }
        % endif
        {{ "cache" if piece.cached else "y" }}[to + {{ piece.offset }}u + i] = value * factor;
    }
}
% endfor
% endblock
% block body
    var head = column / {{ lanes }}u;
    % for piece in pieces
    if head < {{ piece.heads }}u {
        place{{ loop.index0 }}(row, copy, head, column % {{ lanes }}u);
        return;
    }
    head -= {{ piece.heads }}u;
    % endfor
% endblock
