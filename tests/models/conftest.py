from tests.support.remote import cache, certificate, files, hub, waits, web  # noqa: F401
