// One window of a layer's KV cache (see cache.py).
const ELSEWHERE = 0xffffffffu;

// The first word of the entry for a row of the sequence whose page table starts at `pages`.
fn entry_at(pages: u32, cache_row: u32, copy: u32, kv_head: u32) -> u32 {
    let page = step[pages + cache_row / {{ record.page_size }}u] - {{ cache_window * window_pages }}u;
    let slot = page * {{ record.page_size }}u + cache_row % {{ record.page_size }}u;
    let head = (slot * {{ entry.copies }}u + copy % {{ entry.copies }}u) * {{ entry.heads }}u + kv_head;
    return select(ELSEWHERE, head * {{ entry.words }}u, page < {{ window_pages }}u);
}
