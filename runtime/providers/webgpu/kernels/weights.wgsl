// A window of weights (see weights.py), read eight at a time.
{{ bind("w", "vec4<f32>" if window.dtype == "float32" else "vec4<u32>") }}

struct Eight { low: vec4<f32>, high: vec4<f32> }

% if window.dtype == "float32"
alias Packed = Eight;
fn load_packed(index: u32) -> Packed { return Eight(load_w(2u * index), load_w(2u * index + 1u)); }
% else
alias Packed = vec4<u32>;
fn load_packed(index: u32) -> Packed { return load_w(index); }
% endif

fn unpack(p: Packed) -> Eight {
    % if window.dtype == "float32"
    return p;
    % elif window.dtype == "float16"
    return Eight(
        vec4(unpack2x16float(p.x), unpack2x16float(p.y)),
        vec4(unpack2x16float(p.z), unpack2x16float(p.w)),
    );
    % else
    // A bfloat16 is the upper half of an f32.
    let even = bitcast<vec4<f32>>(p << vec4(16u));
    let odd = bitcast<vec4<f32>>(p & vec4(0xffff0000u));
    return Eight(vec4(even.x, odd.x, even.y, odd.y), vec4(even.z, odd.z, even.w, odd.w));
    % endif
}

fn load_eight(index: u32) -> Eight { return unpack(load_packed(index)); }
