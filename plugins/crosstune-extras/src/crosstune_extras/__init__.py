"""Small crosstune plugins, one to a module. `plugin` registers them all without importing any."""
