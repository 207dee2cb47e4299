"""From a finished service to its record."""
