% extends "each.wgsl"
% block declarations
// A column is eight elements. The first window also zeroes the rows of tokens that lie elsewhere.
% include "weights.wgsl"
{{ bind("spans", "vec2<u32>") }}
{{ bind("y", "vec4<f32>") }}
% endblock
% block body
    let local = row_token(row) - spans[copy].x;
    let in_window = local - {{ window.first }}u;
    let to = {{ y.at("row") }} / 4u + 2u * column;
    if local < spans[copy].y && in_window < {{ window.rows }}u {
        let part = load_eight((copy * {{ window.rows }}u + in_window) * {{ columns }}u + column);
        y[to] = part.low * {{ scale }}f;
        y[to + 1u] = part.high * {{ scale }}f;
    }
    % if window.first == 0
    else {
        y[to] = vec4(0.0);
        y[to + 1u] = vec4(0.0);
    }
    % endif
% endblock
