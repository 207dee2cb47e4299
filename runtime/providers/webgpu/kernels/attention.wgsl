// What both attention kernels share: finding a task (see `Tasks`) and its keys, and its results.
% set together, splits, abreast = tasks.together, tasks.splits, tasks.abreast
% include "common.wgsl"
% include "cache.wgsl"
% include "softmax.wgsl"
{{ bind("q", "vec4<f32>") }}
{{ bind("cache", "vec4<f32>") }}
{{ bind("partials") }}
{{ bind("y") }}

struct Task { row: u32, copy: u32, head: u32, split: u32, first: u32, stop: u32 }

fn find_task(number: u32) -> Task {
    % set sets = heads // together
    let rest = number / {{ abreast }}u;
    var task = Task();
    task.split = rest % {{ splits }}u;
    task.head = rest / {{ splits }}u % {{ sets }}u * {{ together }}u;
    task.copy = rest / {{ splits * sets }}u % {{ copies }}u;
    // The last rows see the most keys, so they go first. A task too many wraps round, out of range.
    task.row = row_count() - 1u - (rest / {{ splits * sets * copies }}u * {{ abreast }}u + number % {{ abreast }}u);
    if task.row >= row_count() { return task; }
    let stop = row_cache_row(task.row) + 1u;
    % if reach
    let first = max(row_position(task.row) + 1u, {{ reach }}u) - {{ reach }}u;
    % else
    let first = 0u;
    % endif
    let share = (stop - first + {{ splits - 1 }}u) / {{ splits }}u;
    task.first = first + task.split * share;
    task.stop = min(task.first + share, stop);
    return task;
}

% if "q" in bound
fn query_at(task: Task, i: u32) -> u32 {
    return ({{ q.at("task.row", "task.copy") }} + (task.head + i) * {{ entry.key_words }}u) / 4u;
}
% endif

// The key's first vec4, or ELSEWHERE if it is masked or lies in another window.
fn key_at(task: Task, key: u32) -> u32 {
    let at = entry_at(row_pages(task.row), key, task.copy, task.head / {{ heads // entry.heads }}u);
    let mask = row_mask(task.row);
    let start = row_mask_start(task.row);
    var seen = at != ELSEWHERE;
    if mask != 0u && key >= start {
        seen = seen && (step[mask + (key - start) / 32u] >> ((key - start) % 32u) & 1u) == 1u;
    }
    return select(ELSEWHERE, at / 4u, seen);
}

// Puts out one vec4 of a head's weighted values.
fn emit(task: Task, i: u32, quad: u32, highest: f32, total: f32, values: vec4<f32>) {
    let head = task.head + i;
    % if parts > 1
    let at = partial_at(task.row, task.copy, {{ copies }}u, head, {{ cache_window * splits }}u + task.split);
    if quad == 0u {
        partials[at] = highest;
        partials[at + 1u] = total;
    }
    % for part in range(4)
    partials[at + 4u * quad + {{ 4 + part }}u] = values[{{ part }}];
    % endfor
    % else
    let result = values * finishing_factor(task.copy, head, highest, total);
    let at = {{ y.at("task.row", "task.copy") }} + head * {{ value_size }}u + 4u * quad;
    % for part in range(4)
    if 4u * quad + {{ part }}u < {{ value_size }}u { y[at + {{ part }}u] = result[{{ part }}]; }
    % endfor
    % endif
}
