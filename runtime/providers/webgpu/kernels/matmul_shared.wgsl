// A product in tiles that pass through shared memory, for many rows on a GPU. A team of threads
// covers the tile, each taking every `height`th row and every `width`th weight row. If that leaves
// threads over, several teams divide the inputs among them. The next tile is fetched early.
% include "matmul.wgsl"
% set rows, count = tile.each
% set height = tile.rows // rows
% set width = tile.weight_rows // count
% set teams = tile.threads // (height * width)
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
    next_weights{{ n }} = load_packed(weights{{ n }} + weight_step(min({{ k }} / 8u + octet, {{ inputs // 8 - 1 }}u)));
    % endfor
% endmacro

@compute @workgroup_size({{ tile.threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let number = workgroup_number(id);
    let job = find_job(number / {{ tiles }}u);
    if job.rows == 0u { return; }
    let first_column = number % {{ tiles }}u * {{ tile_columns }}u;
    let across = thread % {{ width }}u;
    let down = thread / {{ width }}u % {{ height }}u;
    let team = thread / {{ height * width }}u;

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
    var next_weights{{ n }}: Packed;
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
        let eight{{ n }} = unpack(next_weights{{ n }});
        weight_tile[2u * octet * {{ weight_pitch }}u + weight_slot{{ n }}] = eight{{ n }}.low;
        weight_tile[(2u * octet + 1u) * {{ weight_pitch }}u + weight_slot{{ n }}] = eight{{ n }}.high;
        % endfor
        workgroupBarrier();
        {{ fetch("k") }}
        % for q in range(0, quads, teams)
        {
            let q = {{ q }}u{{ " + team" if teams > 1 }};
            % for i in range(rows)
            let a{{ i }} = input_tile[q * {{ input_pitch }}u + {{ height * i }}u + down];
            % endfor
            % for n in range(count)
            let b{{ n }} = weight_tile[q * {{ weight_pitch }}u + {{ width * n }}u + across];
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
    % if teams > 1
    // The teams take turns to add up a row, through the tile that they no longer need.
    % for n in range(0, count, 4)
    weight_tile[{{ n // 4 * tile.threads }}u + thread] =
        vec4(sum{{ i }}_{{ n }}, sum{{ i }}_{{ n + 1 }}, sum{{ i }}_{{ n + 2 }}, sum{{ i }}_{{ n + 3 }});
    % endfor
    workgroupBarrier();
    % endif
    if team == {{ i % teams }}u {
        % for n in range(0, count, 4) if teams > 1
        var total{{ n }} = vec4(0.0);
        % for other in range(teams)
        total{{ n }} += weight_tile[{{ n // 4 * tile.threads + other * height * width }}u + thread % {{ height * width }}u];
        % endfor
        % for part in range(4)
        sum{{ i }}_{{ n + part }} = total{{ n }}[{{ part }}];
        % endfor
        % endfor
    }
    {{ "workgroupBarrier();" if teams > 1 }}
    % endfor
    % for i in range(rows)
    if team == {{ i % teams }}u {
        % for n in range(columns)
        store(job, down + {{ height * i }}u, first_column + across + {{ width * n }}u,
            sum{{ i }}_{{ n }}, sum{{ i }}_{{ n + count - columns }});
        % endfor
    }
    % endfor
}
