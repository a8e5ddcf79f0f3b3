"""Reading a config, checking it, and building what it names."""
