% extends "each.wgsl"
% block declarations
// Each rank takes the rows that chose one of its experts, from the rank whose turn it is to send.
// It takes every row's routes, which tell its experts what to skip. A column is a vec4.
{{ bind("x", "vec4<f32>") }}
{{ bind("routes", "vec4<f32>") }}
{{ bind("spans", "vec2<u32>") }}
{{ bind("y", "vec4<f32>") }}
{{ bind("inbox_routes", "vec4<f32>") }}
% endblock
% block body
    let sender = row_turn(row) % {{ tp }}u;
    let chosen = {{ routes.at("row", "sender") }} / 4u;
    if column < {{ routes.stride // 4 }}u {
        inbox_routes[{{ inbox_routes.at("row") }} / 4u + column] = routes[chosen + column];
    }
    var wanted = false;
    % for k in range(top_k)
    wanted = wanted || u32(routes[chosen + {{ k // 4 }}u][{{ k % 4 }}]) - spans[copy].x < spans[copy].y;
    % endfor
    if wanted && column < {{ y.stride // 4 }}u {
        y[{{ y.at("row") }} / 4u + column] = x[{{ x.at("row", "sender") }} / 4u + column];
    }
% endblock
