// A product in tiles that pass through shared memory, for many rows on a GPU. Threads form 8 rows
// of 16. Each takes every 8th row and every 16th weight row, and fetches the next tile early.
% include "matmul.wgsl"
% set rows = tile.rows // 8
% set count = tile.weight_rows // 16
% set columns = count // window.halves
% set tile_columns = tile.weight_rows // window.halves
% set inputs = summed * window.inputs
% set quads = tile.depth // 4
% set input_loads = tile.rows * quads // tile.threads
% set weight_loads = tile.weight_rows * quads // 2 // tile.threads
// One spare column keeps the stores off each other's banks.
% set input_pitch = tile.rows + 1
% set weight_pitch = tile.weight_rows + 1
var<workgroup> input_tile: array<vec4<f32>, {{ quads * input_pitch }}>;
var<workgroup> weight_tile: array<vec4<f32>, {{ quads * weight_pitch }}>;

% macro fetch(k)
    % for n in range(input_loads)
    next_input{{ n }} = vec4(0.0);
    if {{ k }} / 4u + quad < {{ inputs // 4 }}u {
        next_input{{ n }} = x[input{{ n }} + input_step({{ k }} / 8u + quad / 2u) + quad % 2u];
    }
    % endfor
    % for n in range(weight_loads)
    next_weights{{ n }} = load_eight(weights{{ n }} + weight_step(min({{ k }} / 8u + octet, {{ inputs // 8 - 1 }}u)));
    % endfor
% endmacro

@compute @workgroup_size({{ tile.threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let number = workgroup_number(id);
    let job = find_job(number / {{ tiles }}u);
    if job.rows == 0u { return; }
    let first_column = number % {{ tiles }}u * {{ tile_columns }}u;
    let across = thread % 16u;
    let down = thread / 16u;

    let quad = thread % {{ quads }}u;
    let octet = thread % {{ quads // 2 }}u;
    % for n in range(input_loads)
    let input_slot{{ n }} = (thread + {{ n * tile.threads }}u) / {{ quads }}u;
    let input{{ n }} = input_at(job, input_slot{{ n }});
    var next_input{{ n }}: vec4<f32>;
    % endfor
    % for n in range(weight_loads)
    let weight_slot{{ n }} = (thread + {{ n * tile.threads }}u) / {{ quads // 2 }}u;
    let weights{{ n }} =
        weights_at(job, first_column + weight_slot{{ n }} % {{ tile_columns }}u, weight_slot{{ n }} / {{ tile_columns }}u);
    var next_weights{{ n }}: Eight;
    % endfor
    % for i in range(rows)
    % for n in range(count)
    var sum{{ i }}_{{ n }} = 0.0;
    % endfor
    % endfor

    {{ fetch("0u") }}
    for (var k = {{ tile.depth }}u; k < {{ inputs + tile.depth }}u; k += {{ tile.depth }}u) {
        % for n in range(input_loads)
        input_tile[quad * {{ input_pitch }}u + input_slot{{ n }}] = next_input{{ n }};
        % endfor
        % for n in range(weight_loads)
        weight_tile[2u * octet * {{ weight_pitch }}u + weight_slot{{ n }}] = next_weights{{ n }}.low;
        weight_tile[(2u * octet + 1u) * {{ weight_pitch }}u + weight_slot{{ n }}] = next_weights{{ n }}.high;
        % endfor
        workgroupBarrier();
        {{ fetch("k") }}
        % for q in range(quads)
        {
            % for i in range(rows)
            let a{{ i }} = input_tile[{{ q * input_pitch + 8 * i }}u + down];
            % endfor
            % for n in range(count)
            let b{{ n }} = weight_tile[{{ q * weight_pitch + 16 * n }}u + across];
            % for part in "xyzw"
            % for i in range(rows)
            sum{{ i }}_{{ n }} = fma(a{{ i }}.{{ part }}, b{{ n }}.{{ part }}, sum{{ i }}_{{ n }});
            % endfor
            % endfor
            % endfor
        }
        % endfor
        workgroupBarrier();
    }

    % for i in range(rows)
    % for n in range(columns)
    store(job, down + {{ 8 * i }}u, first_column + across + {{ 16 * n }}u,
        sum{{ i }}_{{ n }}, sum{{ i }}_{{ n + count - columns }});
    % endfor
    % endfor
}
