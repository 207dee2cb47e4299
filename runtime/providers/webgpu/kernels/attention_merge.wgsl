% extends "each.wgsl"
% block declarations
// Joins the softmaxes of a head's splits and cache windows.
% include "softmax.wgsl"
{{ bind("partials") }}
{{ bind("y") }}
% endblock
% block body
    let head = column / {{ value_size }}u;
    var highest = LOWEST;
    % for part in range(parts)
    let at{{ part }} = partial_at(row, copy, {{ copies }}u, head, {{ part }}u);
    highest = max(highest, partials[at{{ part }}]);
    % endfor
    var total = 0.0;
    var value = 0.0;
    % for part in range(parts)
    let weight{{ part }} = exp(partials[at{{ part }}] - highest);
    total += weight{{ part }} * partials[at{{ part }} + 1u];
    value += weight{{ part }} * partials[at{{ part }} + 4u + column % {{ value_size }}u];
    % endfor
    y[{{ y.at("row") }} + column] = value * finishing_factor(copy, head, highest, total);
% endblock
