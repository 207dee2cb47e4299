"""Where this machine keeps the real bytes: the wgpu device, RAM and disk."""
