% extends "each.wgsl"
% block declarations
// Normalises and rotates heads, and puts them into y or the cache. `lanes` columns share a head.
% if "cache" in bound
% include "cache.wgsl"
% endif
% include "pieces.wgsl"
{{ bind("y") }}
{{ bind("cache") }}
% for piece in pieces
% set n = loop.index0

fn place{{ n }}(row: u32, copy: u32, head: u32, lane: u32) {
    % if piece.cached
    let to = entry_at(row_pages(row), row_cache_row(row), copy, head);
    if to == ELSEWHERE || copy >= {{ entry.copies }}u { return; }
    % else
    let to = {{ y.at("row") }} + head * {{ piece.pitch }}u;
    % endif
    let source = source{{ n }}(row, copy, head);
    let factor = norm_factor{{ n }}(source);
    for (var i = lane; i < {{ piece.size }}u; i += {{ lanes }}u) {
        {{ "cache" if piece.cached else "y" }}[to + {{ piece.offset }}u + i] = rotated{{ n }}(row, source, i) * factor;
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
