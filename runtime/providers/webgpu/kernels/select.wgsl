% extends "each.wgsl"
% block declarations
{{ bind("x") }}
{{ bind("y") }}
% endblock
% block body
    let source = step[step[2] + row];
    y[{{ y.at("row") }} + column] = x[{{ x.at("source") }} + column];
% endblock
