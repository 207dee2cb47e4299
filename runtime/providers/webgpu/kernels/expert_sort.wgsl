// A thread for each expert of each rank collects the choices that fell on it into jobs.
// jobs[0] counts them; expert_sum.wgsl puts it back to zero.
% include "common.wgsl"
{{ bind("routes") }}
{{ bind("spans", "vec2<u32>") }}
{{ bind("jobs", "atomic<u32>") }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let number = workgroup_number(id) * {{ threads }}u + thread;
    let copy = number / {{ local }}u;
    let local = number % {{ local }}u;
    if copy >= {{ ranks }}u || local >= spans[copy].y { return; }
    let expert = f32(spans[copy].x + local);

    var job = 0u;
    var taken = 0u;
    for (var row = 0u; row < row_count(); row++) {
        var choice = {{ top_k }}u;
        % for k in range(top_k)
        choice = select(choice, {{ k }}u, routes[{{ routes.at("row") }} + {{ k }}u] == expert);
        % endfor
        if choice < {{ top_k }}u {
            if taken == 0u {
                job = (atomicAdd(&jobs[0], 1u) + 1u) * {{ job_words }}u;
                atomicStore(&jobs[job], copy);
                atomicStore(&jobs[job + 1u], local);
            }
            atomicStore(&jobs[job + 2u], taken + 1u);
            atomicStore(&jobs[job + 3u + taken], row * {{ top_k }}u + choice);
            taken = (taken + 1u) % {{ job_words - 3 }}u;
        }
    }
}
