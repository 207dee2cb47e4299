% extends "array.wgsl"
% block declarations
// The maximum, the mean or the weighted sum of a window. A pool has a group for each channel.
{{ bind("x", word) }}
{{ bind("w") }}
{{ bind("bias") }}
% endblock
% block body
    let output = i / WINDOWS % {{ outputs }}u;
    let start = channel_at(i / WINDOWS / {{ outputs }}u, output / {{ outputs // groups }}u, 0u);
    % if op != "MaxPool"
    var result = {{ "bias[output]" if "bias" in bound else "0.0" }};
    % elif word == "f32"
    var result = bitcast<f32>(0xff800000u | (i & 0u)); // No constant may be infinite.
    % else
    var result = {{ word }}({{ 0 if word == "u32" else -(2 ** (element[3:] | int - 1)) }});
    % endif
    var seen = 0.0;
    for (var k = 0u; k < {{ group_channels }}u * TAPS; k++) {
        let tap = find_tap(i % WINDOWS, k % TAPS);
        if tap.inside {
            let v = x[start + k / TAPS * PLANE + tap.at];
            % if op == "Conv"
            result += v * w[output * {{ group_channels }}u * TAPS + k];
            % elif op == "AveragePool"
            result += v;
            % elif word == "f32"
            if is_nan(v) || (v > result && !is_nan(result)) { result = v; }
            % else
            result = max(result, v);
            % endif
        }
        seen += f32({{ "tap.within_pads" if count_pads else "tap.inside" }});
    }
    y[i] = narrow({{ "result / seen" if op == "AveragePool" else "result" }});
% endblock
