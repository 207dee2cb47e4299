// SwiGLU, for the step `activation`. docs/kernels.md describes the bindings.

struct Shape {
    rows: u32,
    ranks: u32,
    inputs: u32,
    outputs: u32,
    input_stride: u32,
    output_stride: u32,
}

@group(0) @binding(0) var<storage, read> shape: Shape;
@group(0) @binding(1) var<storage, read> gate: array<f32>;
@group(0) @binding(2) var<storage, read> up: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

// A graph's `constants` can set this. With any other value, `superchip verify` fails.
override BETA: f32 = 1.0;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    let thread = id.y * grid.x * 64u + id.x;
    let line = thread / shape.outputs; // row * ranks + rank
    let column = thread % shape.outputs;
    if line >= shape.rows * shape.ranks { return; }

    let at = line * shape.input_stride + column;
    let silu = gate[at] / (1.0 + exp(min(-BETA * gate[at], 80.0)));
    y[line * shape.output_stride + column] = silu * up[at];
}
