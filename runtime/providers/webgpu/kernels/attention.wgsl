// What both attention kernels share. A task is `together` query heads of one row, and one split
// of the keys that they see.
% include "common.wgsl"
% include "cache.wgsl"
% include "softmax.wgsl"
{{ bind("q", "vec4<f32>") }}
{{ bind("cache", "vec4<f32>") }}
{{ bind("partials") }}
{{ bind("y") }}

struct Task { row: u32, copy: u32, head: u32, split: u32, first: u32, stop: u32 }

fn find_task(number: u32) -> Task {
    % set teams = heads // together
    var task = Task();
    task.split = number % {{ splits }}u;
    task.head = number / {{ splits }}u % {{ teams }}u * {{ together }}u;
    task.copy = number / {{ splits * teams }}u % {{ q.copies }}u;
    task.row = number / {{ splits * teams * q.copies }}u;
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

fn query_at(task: Task, i: u32) -> u32 {
    return ({{ q.at("task.row", "task.copy") }} + (task.head + i) * {{ entry.key_words }}u) / 4u;
}

// The key's first vec4, or ELSEWHERE if it is masked or lies in another window.
fn key_at(task: Task, key: u32) -> u32 {
    let mask = row_mask(task.row);
    let start = row_mask_start(task.row);
    if mask != 0u && key >= start {
        if (step[mask + (key - start) / 32u] >> ((key - start) % 32u) & 1u) == 0u { return ELSEWHERE; }
    }
    let at = entry_at(row_pages(task.row), key, task.copy, task.head / {{ heads // entry.heads }}u);
    return select(at / 4u, ELSEWHERE, at == ELSEWHERE);
}

// Puts out one vec4 of a head's weighted values.
fn emit(task: Task, i: u32, quad: u32, highest: f32, total: f32, values: vec4<f32>) {
    let head = task.head + i;
    % if parts > 1
    let at = partial_at(task.row, task.copy, {{ q.copies }}u, head, {{ cache_window * splits }}u + task.split);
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
