% extends "array.wgsl"
% block declarations
// One thread, or a whole workgroup of `lanes`, takes a line of `length` elements, `inner` apart.
{{ bind("x") }}
% if lanes > 1
var<workgroup> highs: array<f32, {{ lanes }}>;
var<workgroup> totals: array<f32, {{ lanes }}>;
% endif
% endblock
% block body
    let line = i / {{ lanes }}u;
    let lane = i % {{ lanes }}u;
    let start = line / {{ inner }}u * {{ length * inner }}u + line % {{ inner }}u;
    % set along = "for (var k = lane; k < %du; k += %du)" % (length, lanes)
    % set at = "start + k * %du" % inner
    var highest = x[start];
    {{ along }} { highest = max(highest, x[{{ at }}]); }
    % if lanes > 1
    highs[lane] = highest;
    workgroupBarrier();
    for (var k = 0u; k < {{ lanes }}u; k++) { highest = max(highest, highs[k]); }
    % endif
    var total = 0.0;
    {{ along }} { total += exp(x[{{ at }}] - highest); }
    % if lanes > 1
    totals[lane] = total;
    workgroupBarrier();
    total = 0.0;
    for (var k = 0u; k < {{ lanes }}u; k++) { total += totals[k]; }
    % endif
    {{ along }} { y[{{ at }}] = narrow(exp(x[{{ at }}] - highest) / total); }
% endblock
