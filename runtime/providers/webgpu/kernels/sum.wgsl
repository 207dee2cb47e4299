% extends "each.wgsl"
% block declarations
// y = base + scale * x. With `ranks`, x is summed over them: an all-reduce. With `by_turns` too,
// only the rank that dispatched the row gets the sum: the experts' combine. A column is a vec4.
{{ bind("x", "vec4<f32>") }}
{{ bind("base", "vec4<f32>") }}
{{ bind("y", "vec4<f32>") }}
% endblock
% block body
    var total = vec4(0.0);
    if {{ "copy == row_turn(row) %% %du" % copies if by_turns is defined else "true" }} {
        % for source in (range(ranks) if ranks is defined else ["copy"])
        total += x[{{ x.at("row", "u32(%s)" % source) }} / 4u + column];
        % endfor
    }
    total *= {{ scale }}f;
    % if "base" in bound
    total += base[{{ base.at("row") }} / 4u + column];
    % endif
    y[{{ y.at("row") }} / 4u + column] = total;
% endblock
