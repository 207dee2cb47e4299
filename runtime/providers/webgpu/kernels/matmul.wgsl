// What both matrix kernels share: whose rows a workgroup multiplies, and what becomes of a result.
% include "common.wgsl"
% include "weights.wgsl"
{{ bind("x", "vec4<f32>") }}
{{ bind("gain", "vec4<f32>") }}
{{ bind("bias") }}
{{ bind("base") }}
{{ bind("jobs", "u32") }}
{{ bind("y") }}

// Up to {{ tile.rows }} rows, on one rank, for one matrix of the window.
struct Job { first: u32, rows: u32, copy: u32, matrix: u32 }

% if "jobs" in bound
fn find_job(number: u32) -> Job {
    if number >= jobs[0] { return Job(); }
    let at = (number + 1u) * {{ job_words }}u;
    return Job(at + 3u, jobs[at + 2u], jobs[at], jobs[at] * {{ window.experts }}u + jobs[at + 1u]);
}
fn output_row(job: Job, i: u32) -> u32 { return jobs[job.first + min(i, job.rows - 1u)]; }
fn input_row(job: Job, i: u32) -> u32 { return output_row(job, i) / {{ choices_per_row }}u; }
% else
fn find_job(number: u32) -> Job {
    let first = number / {{ y.copies }}u * {{ tile.rows }}u;
    let copy = number % {{ y.copies }}u;
    let rows = min(row_count() - min(first, row_count()), {{ tile.rows }}u);
    return Job(first, rows, copy, copy % {{ window.copies // summed }}u);
}
fn output_row(job: Job, i: u32) -> u32 { return job.first + min(i, job.rows - 1u); }
fn input_row(job: Job, i: u32) -> u32 { return output_row(job, i); }
% endif

// From a row's start to its `k`th eight inputs, or eight weights. Over `summed` ranks, the row goes
// on in the next rank's slice.
% set own = window.inputs // 8
% if summed > 1
fn input_step(k: u32) -> u32 { return k / {{ own }}u % {{ x.copies }}u * {{ x.stride // 4 }}u + k % {{ own }}u * 2u; }
fn weight_step(k: u32) -> u32 { return k / {{ own }}u * {{ window.rows * own }}u + k % {{ own }}u; }
% else
fn input_step(k: u32) -> u32 { return 2u * k; }
fn weight_step(k: u32) -> u32 { return k; }
% endif

// Rows and columns past the end repeat the last one, and their results are dropped.
fn input_at(job: Job, i: u32) -> u32 { return {{ x.at("input_row(job, i)", "job.copy" if summed == 1 else "0u") }} / 4u; }
fn weights_at(job: Job, column: u32, half: u32) -> u32 {
    let matrix = job.matrix * {{ window.halves }}u + half;
    return (matrix * {{ window.rows }}u + min(column, {{ window.rows - 1 }}u)) * {{ window.inputs // 8 }}u;
}

// `second` is the up projection of a gated window.
fn store(job: Job, i: u32, window_column: u32, first: f32, second: f32) {
    if i >= job.rows || window_column >= {{ window.rows }}u { return; }
    let row = output_row(job, i);
    let copy = job.copy;
    let column = window_column + {{ window.first }}u;
    var sums = vec2(first, second);
    % if "bias" in bound
    let at = job.matrix * {{ window.halves * y.stride }}u + column;
    sums += vec2(bias[at], {{ "bias[at + %du]" % y.stride if window.halves == 2 else "0.0" }});
    % endif
    var result = {{ "gated(sums.x, sums.y)" if window.halves == 2 else "sums.x" }} * {{ scale }}f;
    % if "base" in bound
    result = base[{{ base.at("row") }} + column] + {{ base_scale }}f * result;
    % endif
    y[{{ y.at("row") }} + column] = result;
}
