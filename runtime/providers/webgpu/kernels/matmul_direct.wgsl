// A product straight from memory into registers, for few rows on a GPU and for all on a CPU.
// A team of `lanes` threads shares some weight rows. Given a gain, it RMS-normalises x on the way.
% include "matmul.wgsl"
% set lanes = tile.lanes
% set teams = tile.threads // lanes
% set count = tile.weight_rows // teams
% set columns = count // window.halves
% set loads = summed * window.inputs // 8
% set normed = "gain" in bound
% set totals = count + (1 if normed else 0)
% if lanes > 1
var<workgroup> sums: array<f32, {{ tile.rows * totals * (tile.threads + 1) }}>;
% endif

% macro accumulate(k)
    let along = weight_step({{ k }});
    let across = input_step({{ k }});
    % if normed
    let gain_low = gain[2u * {{ k }}];
    let gain_high = gain[2u * {{ k }} + 1u];
    % endif
    % for n in range(count)
    let w{{ n }} = load_eight(weights{{ n }} + along);
    % endfor
    % for i in range(tile.rows)
    var low{{ i }} = load_x(input{{ i }} + across);
    var high{{ i }} = load_x(input{{ i }} + across + 1u);
    % if normed
    sum{{ i }}_{{ count }} += dot(low{{ i }}, low{{ i }}) + dot(high{{ i }}, high{{ i }});
    low{{ i }} *= gain_low;
    high{{ i }} *= gain_high;
    % endif
    % for n in range(count)
    sum{{ i }}_{{ n }} += dot(low{{ i }}, w{{ n }}.low) + dot(high{{ i }}, w{{ n }}.high);
    % endfor
    % endfor
% endmacro

@compute @workgroup_size({{ tile.threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let number = workgroup_number(id);
    let job = find_job(number / {{ tiles }}u);
    if job.rows == 0u { return; }
    let lane = thread % {{ lanes }}u;
    let first_column = (number % {{ tiles }}u * {{ teams }}u + thread / {{ lanes }}u) * {{ columns }}u;
    % for n in range(count)
    let weights{{ n }} = weights_at(job, first_column + {{ n % columns }}u, {{ n // columns }}u);
    % endfor
    % for i in range(tile.rows)
    let input{{ i }} = input_at(job, {{ i }}u);
    % for n in range(totals)
    var sum{{ i }}_{{ n }} = 0.0;
    % endfor
    % endfor

    % if lanes > 1 and loads <= 4 * lanes
    % for start in range(0, loads, lanes)
    if {{ "true" if start + lanes <= loads else "lane < %du" % (loads - start) }} {
        {{ accumulate("(lane + %du)" % start) }}
    }
    % endfor
    % else
    for (var k = lane; k < {{ loads }}u; k += {{ lanes }}u) {
        {{ accumulate("k") }}
    }
    % endif

    % if lanes > 1
    // Two rounds of partial sums: eight lanes of each team, then its first.
    % set pitch = tile.threads + 1
    % for step in ([8, 1] if lanes > 8 else [1])
    % set holders = lanes if loop.first else 8
    if lane < {{ holders }}u {
        % for i in range(tile.rows)
        % for n in range(totals)
        sums[{{ (i * totals + n) * pitch }}u + thread] = sum{{ i }}_{{ n }};
        % endfor
        % endfor
    }
    workgroupBarrier();
    if lane < {{ step }}u {
        % for i in range(tile.rows)
        % for n in range(totals)
        % for other in range(step, holders, step)
        sum{{ i }}_{{ n }} += sums[{{ (i * totals + n) * pitch + other }}u + thread];
        % endfor
        % endfor
        % endfor
    }
    % endfor
    if lane > 0u { return; }
    % endif

    % if lanes == 1
    // A loop, since CPU drivers take long to compile many copies of the epilogue.
    var results = array(
        % for i in range(tile.rows)
        {% for n in range(count) %}sum{{ i }}_{{ n }}, {% endfor %}
        % endfor
    );
    for (var n = 0u; n < job.rows * {{ columns }}u; n++) {
        let at = n / {{ columns }}u * {{ count }}u + n % {{ columns }}u;
        store(job, n / {{ columns }}u, first_column + n % {{ columns }}u, results[at], results[at + {{ count - columns }}u]);
    }
    % else
    % for i in range(tile.rows)
    % if normed
    let factor{{ i }} = 1.0 / sqrt(sum{{ i }}_{{ count }} / {{ x.width }}f + {{ eps }}f);
    % else
    let factor{{ i }} = 1.0;
    % endif
    % for n in range(columns)
    store(job, {{ i }}u, first_column + {{ n }}u,
        sum{{ i }}_{{ n }} * factor{{ i }}, sum{{ i }}_{{ n + count - columns }} * factor{{ i }});
    % endfor
    % endfor
    % endif
}
