// A workgroup for each row. An expert's place is the number that beat it; ties go to the lower id.
// The choices also go into `results`, after the tokens, for the host to price.
% include "common.wgsl"
% set experts = x.width
% set size = experts // groups
{{ bind("x") }}
{{ bind("bias") }}
{{ bind("layer", "u32") }}
{{ bind("y") }}
{{ bind("results", "u32") }}
var<workgroup> merits: array<f32, {{ experts }}>;
var<workgroup> group_merits: array<f32, {{ groups }}>;
var<workgroup> chosen: array<u32, {{ top_k }}>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup_number(id) / {{ x.copies }}u;
    let copy = workgroup_number(id) % {{ x.copies }}u;
    if row >= row_count() { return; }
    let logits = {{ x.at("row") }};
    for (var e = thread; e < {{ experts }}u; e += {{ threads }}u) {
        merits[e] = {{ "sigmoid" if scoring == "sigmoid" }}(x[logits + e]){{ " + bias[e]" if "bias" in bound }};
    }
    workgroupBarrier();

    % if top_groups < groups
    for (var g = thread; g < {{ groups }}u; g += {{ threads }}u) {
        var best = vec2(merits[g * {{ size }}u], {{ "LOWEST" if size > 1 else "0.0" }});
        for (var e = g * {{ size }}u + 1u; e < (g + 1u) * {{ size }}u; e++) {
            best = vec2(max(best.x, merits[e]), max(best.y, min(best.x, merits[e])));
        }
        group_merits[g] = best.x + best.y;
    }
    workgroupBarrier();
    for (var e = thread; e < {{ experts }}u; e += {{ threads }}u) {
        let own = e / {{ size }}u;
        var place = 0u;
        % for g in range(groups)
        place += u32(group_merits[{{ g }}] > group_merits[own] || (group_merits[{{ g }}] == group_merits[own] && {{ g }}u < own));
        % endfor
        if place >= {{ top_groups }}u { merits[e] = LOWEST; }
    }
    workgroupBarrier();
    % endif

    for (var e = thread; e < {{ experts }}u; e += {{ threads }}u) {
        let merit = merits[e];
        var place = 0u;
        for (var other = 0u; other < {{ experts }}u; other++) {
            place += u32(merits[other] > merit || (merits[other] == merit && other < e));
        }
        if place < {{ top_k }}u { chosen[place] = e; }
    }
    workgroupBarrier();
    if thread > 0u { return; }

    var total = 0.0;
    % for k in range(top_k)
    % if scoring == "softmax"
    let score{{ k }} = exp(merits[chosen[{{ k }}]] - merits[chosen[0]]);
    % else
    let score{{ k }} = sigmoid(x[logits + chosen[{{ k }}]]);
    % endif
    total += score{{ k }};
    % endfor
    % if not normalise and scoring == "softmax"
    total = 0.0;
    for (var e = 0u; e < {{ experts }}u; e++) { total += exp(merits[e] - merits[chosen[0]]); }
    % elif not normalise
    total = 1.0;
    % endif
    let logged = step[1] + (row * {{ layers }}u + layer[0]) * {{ top_k }}u;
    % for k in range(top_k)
    y[{{ y.at("row") }} + {{ k }}u] = f32(chosen[{{ k }}]);
    y[{{ y.at("row") }} + {{ top_k + k }}u] = score{{ k }} / (total + 1e-20f) * {{ scale }}f;
    if copy == 0u { results[logged + {{ k }}u] = chosen[{{ k }}]; }
    % endfor
}
