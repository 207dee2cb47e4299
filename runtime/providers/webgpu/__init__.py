"""The wgpu provider: ops lowered to WGSL dispatches that cover all ranks at once."""
