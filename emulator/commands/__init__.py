"""The commands behind the API and the command line."""
