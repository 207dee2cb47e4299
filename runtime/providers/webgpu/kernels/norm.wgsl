// RMS norm of each run of `size` elements, by a team of `lanes` threads. Without a gain, y gets
// this rank's term of the mean square; with `mean`, that is used instead of the run's own.
% include "common.wgsl"
{{ bind("x") }}
{{ bind("gain") }}
{{ bind("mean") }}
{{ bind("y") }}
var<workgroup> sums: array<f32, {{ threads }}>;

// A GPU's lane has few elements. Unrolled, their loads do not wait for each other.
% macro for_each_element()
    % if lanes == 1
    for (var i = 0u; i < {{ size }}u; i++) { {{ caller() }} }
    % else
    % for start in range(0, size, lanes)
    if {{ "true" if start + lanes <= size else "lane < %du" % (size - start) }} { let i = {{ start }}u + lane; {{ caller() }} }
    % endfor
    % endif
% endmacro

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let team = (workgroup_number(id) * {{ threads }}u + thread) / {{ lanes }}u;
    let lane = thread % {{ lanes }}u;
    let first = team % {{ runs }}u * {{ size }}u;
    let copy = team / {{ runs }}u % {{ y.copies }}u;
    let row = team / {{ runs * y.copies }}u;
    if row >= row_count() { return; }
    let source = {{ x.at("row") }} + first;

    % if "mean" in bound
    let square = mean[{{ mean.at("row") }}];
    % else
    var total = 0.0;
    {% call for_each_element() %}total += x[source + i] * x[source + i];{% endcall %}
    % if lanes > 1
    sums[lane] = total;
    workgroupBarrier();
    for (var half = {{ lanes // 2 }}u; half > 0u; half /= 2u) {
        if lane < half { sums[lane] += sums[lane + half]; }
        workgroupBarrier();
    }
    total = sums[0];
    % endif
    let square = total / {{ size }}f;
    % endif

    % if "gain" in bound
    let factor = 1.0 / sqrt(square + {{ eps }}f);
    let gains = copy % {{ gains[0] }}u * {{ gains[1] }}u;
    let to = {{ y.at("row") }} + first;
    {% call for_each_element() %}y[to + i] = x[source + i] * factor * gain[gains + i];{% endcall %}
    % else
    if lane == 0u { y[{{ y.at("row") }}] = square / {{ shards }}f; }
    % endif
}
