% extends "each.wgsl"
% block declarations
// Writes the `Shape` of a user's kernel: the row count, the `words`, and for attention each row's
// list of cache slots. For RoPE, it also copies each row's cosines and sines.
{{ bind("shape", "u32") }}
{{ bind("angles", "u32") }}
% endblock
% block body
    if number == 0u {
        shape[0] = row_count();
        % for word in words
        shape[{{ loop.index }}] = {{ word }}u;
        % endfor
    }
    % if "angles" in bound
    angles[number] = step[record_at(row) + {{ at }}u + column];
    % endif
    % if keys
    let list = {{ words | length + 1 }}u + row * {{ keys + 1 }}u;
    let first = {{ "max(row_position(row) + 1u, %du) - %du" % (reach, reach) if reach else "0u" }};
    let count = row_cache_row(row) + 1u - first;
    if column == 0u { shape[list] = count; }
    if column >= count { return; }
    let key = first + column;
    let page = step[row_pages(row) + key / {{ record.page_size }}u];
    var slot = page * {{ record.page_size }}u + key % {{ record.page_size }}u;
    if row_mask(row) != 0u && key >= row_mask_start(row) {
        let bit = key - row_mask_start(row);
        if (step[row_mask(row) + bit / 32u] >> (bit % 32u) & 1u) == 0u { slot = 0xffffffffu; }
    }
    shape[list + 1u + column] = slot;
    % endif
% endblock
