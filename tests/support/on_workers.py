"""What tests ask of the ranks that serve a script, which must be able to import it."""

import gc
import os
import resource


def process_of(worker, function=os.getpid):
    return {worker.rank: function()}


def objects():
    gc.collect()
    return len(gc.get_objects())


def limit_memory(worker, more, ranks):
    """To so many bytes more than it has."""
    if worker.rank in ranks:
        with open("/proc/self/statm") as sizes:
            limit = int(sizes.read().split()[0]) * resource.getpagesize() + more
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return {}
