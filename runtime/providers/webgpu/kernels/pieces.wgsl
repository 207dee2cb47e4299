// The pieces of heads (see `Piece`): where they come from, and their norms and rotations.
% for piece in pieces
% set n = loop.index0
{{ bind("x%d" % n) }}
{{ bind("gain%d" % n) }}

fn source{{ n }}(row: u32, copy: u32, head: u32) -> u32 {
    return {{ piece.source.at("row") }} + head * {{ piece.size }}u;
}

fn norm_factor{{ n }}(source: u32) -> f32 {
    % if piece.eps is none
    return 1.0;
    % else
    var total = 0.0;
    for (var i = source; i < source + {{ piece.size }}u; i += {{ piece.run }}u) {
        % for j in range(piece.run)
        total += x{{ n }}[i + {{ j }}u] * x{{ n }}[i + {{ j }}u];
        % endfor
    }
    return 1.0 / sqrt(total / {{ piece.size }}f + {{ piece.eps }}f);
    % endif
}

fn element{{ n }}(source: u32, i: u32) -> f32 {
    return x{{ n }}[source + i]{{ " * gain%d[i]" % n if piece.eps is not none }};
}

fn rotated{{ n }}(row: u32, source: u32, i: u32) -> f32 {
    let value = element{{ n }}(source, i);
    % if piece.pairs
    if i < {{ 2 * piece.pairs }}u {
        % if piece.interleaved
        let pair = i / 2u;
        let partner = i ^ 1u;
        % else
        let pair = i % {{ piece.pairs }}u;
        let partner = (i + {{ piece.pairs }}u) % {{ 2 * piece.pairs }}u;
        % endif
        let angle = record_at(row) + {{ piece.angles }}u + pair;
        let sine = bitcast<f32>(step[angle + {{ piece.pairs }}u]);
        return value * bitcast<f32>(step[angle])
            + element{{ n }}(source, partner) * select(sine, -sine, i < partner);
    }
    % endif
    return value;
}
% endfor
