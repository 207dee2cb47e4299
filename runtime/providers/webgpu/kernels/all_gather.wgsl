% extends "each.wgsl"
% block declarations
// Each rank puts its columns into the whole row, and leaves its padding behind.
{{ bind("x") }}
{{ bind("spans", "vec2<u32>") }}
{{ bind("y") }}
% endblock
% block body
    if column < spans[copy].y {
        y[{{ y.at("row") }} + spans[copy].x + column] = x[{{ x.at("row") }} + column];
    }
% endblock
