"""Keeps the memory of one batch's activations for the next, where glibc would return it to the kernel."""

import numpy as np

# Just below glibc's DEFAULT_MMAP_THRESHOLD_MAX of 32 MiB.
BLOCK_BYTES = 31 << 20


def raise_malloc_thresholds() -> None:
    """Allocate and free one large block without touching it.

    glibc then serves blocks up to that size from its heap, and trims the heap only above twice that size (see
    M_MMAP_THRESHOLD in mallopt(3)). A large step otherwise takes thousands of page faults. Other allocators,
    and thresholds that the user has set, are unaffected.
    """
    np.empty(BLOCK_BYTES, np.uint8)
