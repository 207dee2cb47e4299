// The step buffer (see step.py), and the numbering of workgroups.
{{ bind("step", "u32") }}

const LOWEST = -3.0e38f;

fn row_count() -> u32 { return {{ "1u" if lone else "step[1]" if of_outputs else "step[0]" }}; }
fn record_at(row: u32) -> u32 { return {{ record.header }}u + row * {{ record.words }}u; }
% for field in record.fields
fn row_{{ field }}(row: u32) -> u32 { return step[record_at(row) + {{ loop.index0 }}u]; }
% endfor

fn workgroup_number(id: vec3<u32>) -> u32 { return id.y * {{ grid_width }}u + id.x; }
fn texel(i: u32) -> vec2<u32> { return vec2(i % {{ texture_width }}u, i / {{ texture_width }}u); }

// Written so that no exponential overflows.
fn sigmoid(v: f32) -> f32 {
    let small = exp(-abs(v));
    return select(small, 1.0, v >= 0.0) / (1.0 + small);
}

% if gating is defined
fn gated(gate_in: f32, up_in: f32) -> f32 {
    % if gating.limit is none
    let g = gate_in;
    let u = up_in;
    % else
    let g = min(gate_in, {{ gating.limit }}f);
    let u = clamp(up_in, -{{ gating.limit }}f, {{ gating.limit }}f);
    % endif
    let bent = g{{ " + %rf * g * g * g" % gating.cubic if gating.cubic }};
    return g * sigmoid({{ gating.alpha }}f * bent) * (u + {{ gating.shift }}f);
}
% endif
