% extends "each.wgsl"
% block declarations
// Each rank adds up, by their weights, the results of its own experts. A column is a vec4.
{{ bind("x", "vec4<f32>") }}
{{ bind("routes") }}
{{ bind("spans", "vec2<u32>") }}
{{ bind("y", "vec4<f32>") }}
{{ bind("jobs", "u32") }}
% endblock
% block body
    if number == 0u { jobs[0] = 0u; }
    let chosen = {{ routes.at("row") }};
    var total = vec4(0.0);
    % for k in range(top_k)
    if u32(routes[chosen + {{ k }}u]) - spans[copy].x < spans[copy].y {
        total += routes[chosen + {{ top_k + k }}u] * x[{{ x.at("row * %du + %du" % (top_k, k)) }} / 4u + column];
    }
    % endfor
    y[{{ y.at("row") }} / 4u + column] = total;
% endblock
