from tests.plugins.fixtures import install, own_registry, site  # noqa: F401
