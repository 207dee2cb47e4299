// Copies the start of a buffer into a texture.
% include "common.wgsl"
{{ bind("source", "vec4<u32>") }}
{{ bind("mirror") }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let i = workgroup_number(id) * {{ threads }}u + thread;
    if i < arrayLength(&source) && texel(i).y < textureDimensions(mirror).y {
        textureStore(mirror, texel(i), source[i]);
    }
}
