import os

import psutil


def usable_cores() -> int:
    """Physical cores, within what a scheduler has granted this process."""
    granted = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(granted, psutil.cpu_count(logical=False) or granted)
