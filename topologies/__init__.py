"""Hardware as data, and the ground floor: units, dtypes and the error type."""
