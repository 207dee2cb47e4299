"""Array graphs on the device. Every element takes 32 bits there."""
