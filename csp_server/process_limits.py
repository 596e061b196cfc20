"""Resource limits of the provider's process."""

import resource

MAX_OPEN_FILES = 65_536


def raise_open_file_limit() -> int:
    """Raise the soft limit on file descriptors, and return it. Each connection needs one."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = min(hard_limit, MAX_OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    return soft_limit
