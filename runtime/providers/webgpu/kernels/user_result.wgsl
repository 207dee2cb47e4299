% extends "each.wgsl"
% block declarations
// Takes what a user's kernel wrote, for the rows of its phase, and finishes a projection.
{{ bind("x") }}
{{ bind("bias") }}
{{ bind("y") }}
% endblock
% block body
    % if phase
    let tokens = row_chunk_tokens({{ "step[step[2] + row]" if of_outputs else "row" }});
    if tokens {{ "!=" if phase == "decode" else "==" }} 1u { return; }
    % endif
    var result = x[{{ x.at("row") }} + column];
    % if "bias" in bound
    result += bias[copy * {{ x.stride }}u + column];
    % endif
    y[{{ y.at("row") }} + column] = result * {{ scale }}f;
% endblock
