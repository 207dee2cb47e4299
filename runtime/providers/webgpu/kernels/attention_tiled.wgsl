// For GPUs: a workgroup for each task. Each thread scores one key of a tile; then the threads
// regroup as slices of keys by vec4s of the value, so that values are read in whole lines.
% include "attention.wgsl"
% set key_quads = entry.key_words // 4
% set value_quads = entry.value_words // 4
% set slices = [threads // value_quads, 16] | min
var<workgroup> queries: array<vec4<f32>, {{ together * key_quads }}>;
var<workgroup> entries: array<u32, {{ threads }}>;
var<workgroup> scores: array<f32, {{ together * threads }}>;
var<workgroup> highs: array<f32, {{ together * 16 }}>;
var<workgroup> slice_values: array<vec4<f32>, {{ slices * value_quads }}>;
var<workgroup> slice_totals: array<f32, {{ slices }}>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let task = find_task(workgroup_number(id));
    if task.row >= row_count() { return; }
    let quad = thread % {{ value_quads }}u;
    let slice = thread / {{ value_quads }}u;
    for (var i = thread; i < {{ together * key_quads }}u; i += {{ threads }}u) {
        queries[i] = q[query_at(task, 0u) + i] * {{ scale }}f;
    }
    % for i in range(together)
    var highest{{ i }} = LOWEST;
    var total{{ i }} = 0.0;
    var values{{ i }} = vec4(0.0);
    % endfor

    for (var first = task.first; first < task.stop; first += {{ threads }}u) {
        var at = ELSEWHERE;
        if first + thread < task.stop { at = key_at(task, first + thread); }
        let seen = at != ELSEWHERE;
        workgroupBarrier();
        % for i in range(together)
        var products{{ i }} = vec4(0.0);
        % endfor
        if seen {
            % for d in range(key_quads)
            let k{{ d }} = cache[at + {{ d }}u];
            % for i in range(together)
            products{{ i }} += queries[{{ i * key_quads + d }}] * k{{ d }};
            % endfor
            % endfor
        }
        entries[thread] = select(0u, at, seen) + {{ entry.value_offset // 4 }}u;
        % for i in range(together)
        let score{{ i }} = select(LOWEST, dot(products{{ i }}, vec4(1.0)), seen);
        scores[{{ i * threads }}u + thread] = score{{ i }};
        % endfor
        workgroupBarrier();

        if thread < {{ together * 16 }}u {
            let start = thread / 16u * {{ threads }}u + thread % 16u;
            var high = LOWEST;
            % for other in range(0, threads, 16)
            high = max(high, scores[start + {{ other }}u]);
            % endfor
            highs[thread] = high;
        }
        workgroupBarrier();
        % for i in range(together)
        var top{{ i }} = highest{{ i }};
        % for other in range(16)
        top{{ i }} = max(top{{ i }}, highs[{{ 16 * i + other }}]);
        % endfor
        scores[{{ i * threads }}u + thread] = select(0.0, exp(score{{ i }} - top{{ i }}), seen);
        total{{ i }} *= exp(highest{{ i }} - top{{ i }});
        values{{ i }} *= exp(highest{{ i }} - top{{ i }});
        highest{{ i }} = top{{ i }};
        % endfor
        workgroupBarrier();

        // Unrolled in runs, so that many loads are in flight.
        % for run in range(0, threads, slices) | batch(16)
        if slice < {{ slices }}u && first + {{ run[0] }}u < task.stop {
            % for start in run
            let key{{ start }} = min(slice + {{ start }}u, {{ threads - 1 }}u);
            let v{{ start }} = cache[entries[key{{ start }}] + quad];
            % endfor
            % for start in run
            if {{ "true" if start + slices <= threads else "slice < %du" % (threads - start) }} {
                % for i in range(together)
                total{{ i }} += scores[{{ i * threads }}u + key{{ start }}];
                values{{ i }} += scores[{{ i * threads }}u + key{{ start }}] * v{{ start }};
                % endfor
            }
            % endfor
        }
        % endfor
    }

    % for i in range(together)
    workgroupBarrier();
    if slice < {{ slices }}u {
        slice_values[thread] = values{{ i }};
        if quad == 0u { slice_totals[slice] = total{{ i }}; }
    }
    workgroupBarrier();
    if slice == 0u {
        % for other in range(1, slices)
        values{{ i }} += slice_values[{{ other * value_quads }}u + quad];
        total{{ i }} += slice_totals[{{ other }}];
        % endfor
        emit(task, {{ i }}u, quad, highest{{ i }}, total{{ i }}, values{{ i }});
    }
    % endfor
}
