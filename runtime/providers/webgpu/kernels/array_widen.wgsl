% extends "array.wgsl"
% block declarations
// From f16, as the host sent it. NumPy takes longer to widen an array than to upload it.
{{ bind("x", "u32") }}
% endblock
% block body
    y[i] = unpack2x16float(x[i / 2u])[i % 2u];
% endblock
