// The frame of a kernel on arrays (see arrays/recorder.py). `i` numbers its `count` threads.
% include "common.wgsl"
{{ bind("y", "u32" if half is defined else word) }}

fn is_nan(v: f32) -> bool { return (bitcast<u32>(v) & 0x7fffffffu) > 0x7f800000u; }

// A word, rounded or wrapped to the array's own type.
fn narrow(v: {{ word }}) -> {{ word }} {
    % if element in ("float16", "bfloat16")
    % set dropped = 13 if element == "float16" else 16
    if is_nan(v) { return v; }
    let bits = bitcast<u32>(v);
    % if element == "float16"
    if abs(v) < 0x1p-14f { return round(v * 0x1p24f) * 0x1p-24f; }
    if abs(v) >= 65520.0 { return bitcast<f32>((bits & 0x80000000u) | 0x7f800000u); }
    % endif
    let nearest_even = bits + {{ 2 ** (dropped - 1) - 1 }}u + ((bits >> {{ dropped }}u) & 1u);
    return bitcast<f32>((nearest_even >> {{ dropped }}u) << {{ dropped }}u);
    % elif element.endswith(("int8", "int16"))
    return extractBits(v, 0u, {{ element.split("int")[1] }}u);
    % else
    return v;
    % endif
}

% if slides is defined
// Where a tap of a window lies in its channel, and whether that is within the input at all.
struct Tap { at: u32, inside: bool, within_pads: bool }
% set sizes = namespace(plane=1, windows=1, taps=1)
fn find_tap(window: u32, tap: u32) -> Tap {
    var found = Tap(0u, true, true);
    % for s in slides | reverse
    {
        let along = window / {{ sizes.windows }}u % {{ s.windows }}u * {{ s.stride }}u + tap / {{ sizes.taps }}u % {{ s.taps }}u * {{ s.dilation }}u;
        found.at += (along - {{ s.before }}u) * {{ sizes.plane }}u;
        found.inside &= along - {{ s.before }}u < {{ s.size }}u;
        found.within_pads &= along < {{ s.over_pads().size }}u;
    }
    % set sizes.plane = sizes.plane * s.size
    % set sizes.windows = sizes.windows * s.windows
    % set sizes.taps = sizes.taps * s.taps
    % endfor
    return found;
}
const PLANE = {{ sizes.plane }}u;
const WINDOWS = {{ sizes.windows }}u;
const TAPS = {{ sizes.taps }}u;

fn channel_at(sample: u32, group: u32, channel: u32) -> u32 {
    return (sample * {{ channels }}u + group * {{ group_channels }}u + channel) * PLANE;
}
% endif
{% block declarations %}{% endblock %}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let i = workgroup_number(id) * {{ threads }}u + thread;
    if {{ "workgroup_number(id) * %du" % threads if lanes is defined and lanes > 1 else "i" }} >= {{ count }}u { return; }
    {% block body %}{% endblock %}
}
