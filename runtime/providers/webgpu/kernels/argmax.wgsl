// A workgroup for each row of logits. Ties go to the lowest token.
% include "common.wgsl"
{{ bind("x", "vec4<f32>") }}
{{ bind("results", "u32") }}
var<workgroup> bests: array<f32, {{ threads }}>;
var<workgroup> tokens: array<u32, {{ threads }}>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = workgroup_number(id);
    if row >= row_count() { return; }
    let source = {{ x.at("row", "0u") }} / 4u;
    var best = LOWEST;
    var token = 0u;
    // Four loads in flight at a time.
    for (var i = 4u * thread; i < {{ x.width }}u; i += {{ 16 * threads }}u) {
        % for load in range(4)
        let first{{ load }} = i + {{ 4 * threads * load }}u;
        let four{{ load }} = x[source + min(first{{ load }}, {{ x.width - 1 }}u) / 4u];
        % endfor
        % for load in range(4)
        % for part in range(4)
        if first{{ load }} + {{ part }}u < {{ x.width }}u && four{{ load }}[{{ part }}] > best {
            best = four{{ load }}[{{ part }}];
            token = first{{ load }} + {{ part }}u;
        }
        % endfor
        % endfor
    }
    bests[thread] = best;
    tokens[thread] = token;
    workgroupBarrier();
    for (var half = {{ threads // 2 }}u; half > 0u; half /= 2u) {
        if thread < half {
            let other = bests[thread + half];
            let earlier = tokens[thread + half] < tokens[thread];
            if other > bests[thread] || (other == bests[thread] && earlier) {
                bests[thread] = other;
                tokens[thread] = tokens[thread + half];
            }
        }
        workgroupBarrier();
    }
    if thread == 0u { results[row] = tokens[0]; }
}
