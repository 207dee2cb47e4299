// A lone row needs no other row's entry. So each workgroup makes its queries and the new entry
// for itself, and `heads.wgsl` need not be dispatched first.
% include "pieces.wgsl"
% set entry_start = together * entry.key_words
% set words = entry_start + entry.words
% set group = heads // entry.heads
var<workgroup> fresh: array<f32, {{ words }}>;

fn fresh_word(task: Task, word: u32) -> f32 {
    let cached = word >= {{ entry_start }}u;
    let head = select(task.head + word / {{ entry.key_words }}u, task.head / {{ group }}u, cached);
    let i = select(word % {{ entry.key_words }}u, word - {{ entry_start }}u, cached);
    % for piece in pieces
    % set n = loop.index0
    if {{ "cached" if piece.cached else "!cached" }} && i - {{ piece.offset }}u < {{ piece.size }}u {
        let source = source{{ n }}(task.row, task.copy, head);
        return rotated{{ n }}(task.row, source, i - {{ piece.offset }}u) * norm_factor{{ n }}(source);
    }
    % endfor
    return 0.0;
}

fn make_heads(task: Task, thread: u32) {
    % for start in range(0, words, threads)
    if {{ start }}u + thread < {{ words }}u { fresh[{{ start }}u + thread] = fresh_word(task, {{ start }}u + thread); }
    % endfor
    workgroupBarrier();
}

fn fresh_four(at: u32) -> vec4<f32> { return vec4(fresh[at], fresh[at + 1u], fresh[at + 2u], fresh[at + 3u]); }
fn query(task: Task, i: u32, quad: u32) -> vec4<f32> { return fresh_four(i * {{ entry.key_words }}u + 4u * quad); }
fn new_entry(quad: u32) -> vec4<f32> { return fresh_four({{ entry_start }}u + 4u * quad); }

// One of the workgroups that have made the entry stores it.
fn store_entry(task: Task, thread: u32) {
    let to = entry_at(row_pages(task.row), row_cache_row(task.row), task.copy, task.head / {{ group }}u);
    if to == ELSEWHERE || task.split > 0u || task.head % {{ group }}u > 0u || task.copy >= {{ entry.copies }}u { return; }
    for (var quad = thread; quad < {{ entry.words // 4 }}u; quad += {{ threads }}u) {
        cache[to / 4u + quad] = new_entry(quad);
    }
}
