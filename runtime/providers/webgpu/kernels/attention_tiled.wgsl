// For GPUs. A team of `lanes` threads reads a tile of four entries, in whole lines, and keeps a
// softmax of its own. A workgroup has `abreast` tasks, which in a prompt read the same entries.
// Each task's keys are divided among `slices` teams, whose softmaxes are joined at the end.
% include "attention.wgsl"
% set together, abreast, threads, lanes = tasks.together, tasks.abreast, tasks.threads, tasks.lanes
% set key_quads = entry.key_words // 4
% set value_quads = entry.value_words // 4
// A latent entry has no value of its own, but that of its key.
% set value_start = entry.value_offset // 4
% set key_loads = range(0, key_quads, lanes)
% set value_loads = range(0, value_quads, lanes)
% set teams = threads // lanes
% set slices = teams // abreast
// One spare element for each team keeps the teams off each other's banks.
% set pitch = teams * (lanes + 1)
var<workgroup> products: array<vec4<f32>, {{ together * pitch }}>;
var<workgroup> lengths: array<u32, {{ abreast }}>;
var<workgroup> highs: array<f32, {{ teams }}>;
var<workgroup> totals: array<f32, {{ teams }}>;
var<workgroup> weighted: array<vec4<f32>, {{ teams * value_quads }}>;

% if lone
% include "attention_lone.wgsl"
% else
fn query(task: Task, i: u32, quad: u32) -> vec4<f32> { return q[query_at(task, i) + quad]; }
% endif

{% macro quad(start, count) -%}
{{ "%du + lane" % start if start + lanes <= count else "min(%du + lane, %du)" % (start, count - 1) }}
{%- endmacro %}

// Where four keys lie, from the one that is `offset` into the task.
fn keys_at(task: Task, offset: u32) -> vec4<u32> {
    if task.first + offset >= task.stop { return vec4(ELSEWHERE); }
    let keys = task.first + offset + vec4(0u, 1u, 2u, 3u);
    let real = min(keys, vec4(task.stop - 1u));
    let at = vec4(key_at(task, real.x), key_at(task, real.y), key_at(task, real.z), key_at(task, real.w));
    return select(vec4(ELSEWHERE), at, keys == real);
}

% macro load(name, start, quads)
        % for key in range(4)
        % for d in range(0, quads, lanes)
        var {{ name }}{{ key }}_{{ d }} = cache[at[{{ key }}] + {{ start }}u + {{ quad(d, quads) }}];
        % endfor
        % endfor
% endmacro

// Put in afterwards, since a choice at each load would make the loads wait for each other.
% macro use_new_entry(name, start, quads)
        % for key in range(4) if lone
        if task.first + offset + {{ key }}u == row_cache_row(task.row) {
            % for d in range(0, quads, lanes)
            {{ name }}{{ key }}_{{ d }} = new_entry({{ start }}u + {{ quad(d, quads) }});
            % endfor
        }
        % endfor
% endmacro

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let lane = thread % {{ lanes }}u;
    let team = thread / {{ lanes }}u;
    let slice = team % {{ slices }}u;
    let task = find_task(workgroup_number(id) * {{ abreast }}u + team / {{ slices }}u);
    let live = task.row < row_count();
    // All threads must reach the barriers, so they loop as long as the longest task.
    var length = task.stop - min(task.first, task.stop);
    % if abreast > 1
    if lane == 0u && slice == 0u { lengths[team / {{ slices }}u] = length; }
    workgroupBarrier();
    % for other in range(abreast)
    length = max(length, lengths[{{ other }}]);
    % endfor
    % else
    if !live { return; }
    % endif
    var next = keys_at(task, 4u * slice);
    % if lone
    make_heads(task, thread);
    % endif

    % for i in range(together)
    % for d in key_loads
    var q{{ i }}_{{ d }} = vec4(0.0);
    if live && {{ d }}u + lane < {{ key_quads }}u { q{{ i }}_{{ d }} = query(task, {{ i }}u, {{ d }}u + lane) * {{ scale }}f; }
    % endfor
    var highest{{ i }} = LOWEST;
    var total{{ i }} = 0.0;
    % for d in value_loads
    var values{{ i }}_{{ d }} = vec4(0.0);
    % endfor
    % endfor

    for (var done = 0u; done < length; done += {{ 4 * slices }}u) {
        let offset = done + 4u * slice;
        let seen = next != vec4(ELSEWHERE);
        let at = select(vec4(0u), next, seen);
        {{ load("k", 0, key_quads) }}
        // The values are asked for at once, if there are registers for them.
        {{ load("v", value_start, value_quads) if value_start and together < 4 }}
        next = keys_at(task, offset + {{ 4 * slices }}u);
        {{ use_new_entry("k", 0, key_quads) }}
        workgroupBarrier();
        % for i in range(together)
        var sums{{ i }} = vec4(0.0);
        % for d in key_loads
        % for part in "xyzw"
        sums{{ i }} = fma(vec4(q{{ i }}_{{ d }}.{{ part }}), vec4({% for key in range(4) %}k{{ key }}_{{ d }}.{{ part }}, {% endfor %}), sums{{ i }});
        % endfor
        % endfor
        products[{{ i * pitch }}u + thread + team] = sums{{ i }};
        % endfor
        {{ load("v", value_start, value_quads) if value_start and together == 4 }}
        workgroupBarrier();
        {{ use_new_entry("v", value_start, value_quads) if value_start }}

        % for i in range(together)
        {
            var scores = products[{{ i * pitch }}u + team * {{ lanes + 1 }}u];
            % for other in range(1, lanes)
            scores += products[{{ i * pitch + other }}u + team * {{ lanes + 1 }}u];
            % endfor
            scores = select(vec4(LOWEST), scores, seen);
            let top = max(highest{{ i }}, max(max(scores.x, scores.y), max(scores.z, scores.w)));
            let weights = select(vec4(0.0), exp(scores - top), seen);
            let kept = exp(highest{{ i }} - top);
            highest{{ i }} = top;
            total{{ i }} = total{{ i }} * kept + dot(weights, vec4(1.0));
            % for d in value_loads
            values{{ i }}_{{ d }} *= kept;
            % for key in range(4)
            values{{ i }}_{{ d }} = fma(vec4(weights[{{ key }}]), {{ "v" if value_start else "k" }}{{ key }}_{{ d }}, values{{ i }}_{{ d }});
            % endfor
            % endfor
        }
        % endfor
    }

    % for i in range(together)
    {
        let first = team - slice;
        if lane == 0u { highs[team] = highest{{ i }}; }
        workgroupBarrier();
        var top = LOWEST;
        % for other in range(slices)
        top = max(top, highs[first + {{ other }}u]);
        % endfor
        let kept = exp(highest{{ i }} - top);
        if lane == 0u { totals[team] = total{{ i }} * kept; }
        % for d in value_loads
        if {{ d }}u + lane < {{ value_quads }}u { weighted[team * {{ value_quads }}u + {{ d }}u + lane] = values{{ i }}_{{ d }} * kept; }
        % endfor
        workgroupBarrier();
        % for start in range(0, value_quads, slices * lanes)
        if live && {{ start }}u + slice * {{ lanes }}u + lane < {{ value_quads }}u {
            let quad = {{ start }}u + slice * {{ lanes }}u + lane;
            var total = 0.0;
            var values = vec4(0.0);
            % for other in range(slices)
            total += totals[first + {{ other }}u];
            values += weighted[(first + {{ other }}u) * {{ value_quads }}u + quad];
            % endfor
            emit(task, {{ i }}u, quad, top, total, values);
        }
        % endfor
    }
    % endfor
    % if lone
    store_entry(task, thread);
    % endif
}
