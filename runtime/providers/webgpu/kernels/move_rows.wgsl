// Copies the slots of one cache window into `held`, or back. A thread moves one vec4.
// `moves` starts with their count, and goes on with each one's source and target.
{{ bind("moves", "vec2<u32>") }}
{{ bind("cache", "vec4<u32>") }}
{{ bind("held", "vec4<u32>") }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let number = (id.y * {{ grid_width }}u + id.x) * {{ threads }}u + thread;
    let pair = number / {{ columns }}u;
    if pair >= moves[0].x { return; }
    let slot = moves[pair + 1u].{{ "x" if gather else "y" }};
    if slot / {{ slots }}u != {{ window }}u { return; }
    let at = slot % {{ slots }}u * {{ columns }}u + number % {{ columns }}u;
    {{ "held[number] = cache[at];" if gather else "cache[at] = held[number];" }}
}
