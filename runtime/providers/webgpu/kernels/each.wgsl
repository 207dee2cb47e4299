// The frame of a kernel with a thread for each row, copy and column.
% include "common.wgsl"
{% block declarations %}{% endblock %}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let number = workgroup_number(id) * {{ threads }}u + thread;
    let column = number % {{ columns }}u;
    let copy = number / {{ columns }}u % {{ copies }}u;
    let row = number / {{ columns * copies }}u;
    if row >= row_count() { return; }
    {% block body %}{% endblock %}
}
