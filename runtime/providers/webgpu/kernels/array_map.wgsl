% extends "array.wgsl"
% block declarations
// Each element from one element of each input.
% for view in views
{{ bind("x%d" % loop.index0, word) }}
% endfor

// Drivers' own overflow for large arguments, and lose the digits of small ones.
fn careful_tanh(v: f32) -> f32 {
    if abs(v) < 0.1 { return v * (1.0 + v * v * (v * v * (2.0 / 15.0) - 1.0 / 3.0)); }
    let small = exp(-2.0 * abs(v));
    return select(1.0, -1.0, v < 0.0) * (1.0 - small) / (1.0 + small);
}

// By its bits, as drivers turn a comparison with zero into a maximum, which loses NaN.
fn is_negative(v: f32) -> bool { return bitcast<i32>(v) <= -0x800000; }
% endblock
% block body
    % for view in views
    let {{ "abcde"[loop.index0] }} = x{{ loop.index0 }}[{{ view.at("i") }}];
    % endfor
    % if op == "BatchNormalization"
    let result = (a - d) * (b / sqrt(e + {{ epsilon }}f)) + c;
    % else
    let result = {{ {
        "Add": "a + b",
        "Sub": "a - b",
        "Mul": "a * b",
        "Div": "a / b" if word == "f32" else "select(a / b, 0, b == 0)",
        "Relu": "select(a, 0, is_negative(a))" if word == "f32" else "max(a, 0)",
        "Sigmoid": "sigmoid(a)",
        "Tanh": "careful_tanh(a)",
        "Transpose": "a",
    }[op] }};
    % endif
    y[i] = narrow(result);
% endblock
