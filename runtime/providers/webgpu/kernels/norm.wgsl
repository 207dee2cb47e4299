// RMS norm of each run of `size` elements, by a team of `lanes` threads. Without a gain, y gets
// this rank's term of the mean square; with `mean`, that is used instead of the run's own.
% include "common.wgsl"
{{ bind("x") }}
{{ bind("gain") }}
{{ bind("mean") }}
{{ bind("y") }}
var<workgroup> sums: array<f32, {{ threads }}>;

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
    for (var i = lane; i < {{ size }}u; i += {{ lanes }}u) { total += x[source + i] * x[source + i]; }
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
    for (var i = lane; i < {{ size }}u; i += {{ lanes }}u) {
        y[{{ y.at("row") }} + first + i] = x[source + i] * factor * gain[gains + i];
    }
    % else
    if lane == 0u { y[{{ y.at("row") }}] = square / {{ shards }}f; }
    % endif
}
