% extends "array.wgsl"
% block declarations
// An operand of a product, in padded rows of `words`. The step buffer has their count and start.
% set copies, rows, columns = views
{{ bind("x") }}

fn fetch(copy: u32, row: u32, column: u32) -> f32 {
    if column >= {{ columns.size }}u { return 0.0; }
    % if slides is defined
    let tap = find_tap(row % WINDOWS, column % TAPS);
    if !tap.inside { return 0.0; }
    return x[channel_at(row / WINDOWS, copy, column / TAPS) + tap.at];
    % else
    return x[{{ copies.at("copy") }} + {{ rows.at("row") }} + {{ columns.at("column") }}];
    % endif
}
% endblock
% block body
    let line = i / {{ words }}u;
    let column = i % {{ words }}u;
    % if copies_first
    let copy = line / step[0];
    let row = step[1] + line % step[0];
    % else
    let copy = line % {{ views[0].size }}u;
    let row = step[1] + line / {{ views[0].size }}u;
    % endif
    % if half
    y[i] = pack2x16float(vec2(fetch(copy, row, 2u * column), fetch(copy, row, 2u * column + 1u)));
    % else
    y[i] = bitcast<u32>(fetch(copy, row, column));
    % endif
% endblock
