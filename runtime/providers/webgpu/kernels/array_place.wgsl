% extends "array.wgsl"
% block declarations
// Takes sums [row, copy, column] to their places, scaled and biased. step[1] is their first row.
{{ bind("sums") }}
{{ bind("bias") }}
% endblock
% block body
    % set copies, rows, columns = views
    let line = i / {{ columns.size }}u;
    let row = step[1] + line / {{ copies.size }}u;
    let at = {{ copies.at("line %% %du" % copies.size) }} + {{ rows.at("row") }} + {{ columns.at("i %% %du" % columns.size) }};
    var result = {{ alpha }}f * sums[i];
    % if "bias" in bound
    result += {{ beta }}f * bias[{{ bias_view.at("at") }}];
    % endif
    y[at] = narrow(result);
% endblock
