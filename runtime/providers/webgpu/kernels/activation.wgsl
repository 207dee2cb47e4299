% extends "each.wgsl"
% block declarations
{{ bind("gate") }}
{{ bind("up") }}
{{ bind("y") }}
% endblock
% block body
    y[{{ y.at("row") }} + column] =
        gated(gate[{{ gate.at("row") }} + column], up[{{ up.at("row") }} + column]);
% endblock
