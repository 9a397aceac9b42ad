from tests.support.fixtures import saved  # noqa: F401
from tests.support.remote import cache, certificate, files, hub, waits, web  # noqa: F401
