// A softmax in progress is its highest score and its sum of exp(score - highest).
{{ bind("sinks") }}

// What turns the values, weighted in the same way, into the head's result.
fn finishing_factor(copy: u32, head: u32, highest: f32, total: f32) -> f32 {
    % if "sinks" in bound
    let sink = sinks[copy % {{ sink_copies }}u * {{ (heads + 7) // 8 * 8 }}u + head];
    let top = max(highest, sink);
    return exp(highest - top) / (total * exp(highest - top) + exp(sink - top));
    % else
    return 1.0 / total;
    % endif
}

// In `partials`: the highest score, the sum, two spare words, and the weighted values.
fn partial_at(row: u32, copy: u32, copies: u32, head: u32, part: u32) -> u32 {
    return (((row * copies + copy) * {{ heads }}u + head) * {{ parts }}u + part) * {{ entry.value_words + 4 }}u;
}
