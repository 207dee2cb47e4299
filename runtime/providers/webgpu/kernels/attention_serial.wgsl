// For CPUs: a thread for each task, walking its keys with one loop iteration for each.
% include "attention.wgsl"
% set together, threads = tasks.together, tasks.threads
% set key_quads = entry.key_words // 4
% set value_quads = entry.value_words // 4

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(workgroup_number(id) * {{ threads }}u + thread);
    if task.row >= row_count() { return; }
    % for i in range(together)
    % for d in range(key_quads)
    let q{{ i }}_{{ d }} = q[query_at(task, {{ i }}u) + {{ d }}u] * {{ scale }}f;
    % endfor
    var highest{{ i }} = LOWEST;
    var total{{ i }} = 0.0;
    % for d in range(value_quads)
    var values{{ i }}_{{ d }} = vec4(0.0);
    % endfor
    % endfor

    for (var key = task.first; key < task.stop; key++) {
        let found = key_at(task, key);
        let seen = found != ELSEWHERE;
        let at = select(0u, found, seen);
        % for d in range(key_quads)
        let k{{ d }} = load_cache(at + {{ d }}u);
        % endfor
        % for i in range(together)
        var products{{ i }} = vec4(0.0);
        % for d in range(key_quads)
        products{{ i }} += q{{ i }}_{{ d }} * k{{ d }};
        % endfor
        let score{{ i }} = select(LOWEST, dot(products{{ i }}, vec4(1.0)), seen);
        let top{{ i }} = max(highest{{ i }}, score{{ i }});
        let kept{{ i }} = exp(highest{{ i }} - top{{ i }});
        let weight{{ i }} = select(0.0, exp(score{{ i }} - top{{ i }}), seen);
        highest{{ i }} = top{{ i }};
        total{{ i }} = total{{ i }} * kept{{ i }} + weight{{ i }};
        % endfor
        % for d in range(value_quads)
        let v{{ d }} = {{ "load_cache(at + %du)" % (entry.value_offset // 4 + d) if entry.value_offset else "k%d" % d }};
        % for i in range(together)
        values{{ i }}_{{ d }} = values{{ i }}_{{ d }} * kept{{ i }} + v{{ d }} * weight{{ i }};
        % endfor
        % endfor
    }

    % for i in range(together)
    % for d in range(value_quads)
    emit(task, {{ i }}u, {{ d }}u, highest{{ i }}, total{{ i }}, values{{ i }}_{{ d }});
    % endfor
    % endfor
}
