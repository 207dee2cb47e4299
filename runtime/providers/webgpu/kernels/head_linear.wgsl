% extends "each.wgsl"
% block declarations
// Each head times its own block of the f32 matrix w.
{{ bind("x") }}
{{ bind("w") }}
{{ bind("y") }}
% endblock
% block body
    % set shards, height, pitch = matrix
    let head = column / {{ outputs }}u;
    let source = {{ x.at("row") }} + head * {{ inputs }}u;
    let top = copy % {{ shards }}u * {{ height }}u;
    var total = 0.0;
    for (var i = 0u; i < {{ inputs }}u; i++) {
        % if transposed
        let at = (top + head * {{ inputs }}u + i) * {{ pitch }}u + column % {{ outputs }}u;
        % else
        let at = (top + column) * {{ pitch }}u + i;
        % endif
        total += x[source + i] * w[at];
    }
    y[{{ y.at("row") }} + column] = total;
% endblock
