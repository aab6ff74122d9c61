"""Recognise running out of memory, which torch and its libraries report in many forms."""

import re

_ON_THE_CPU = re.compile(r"DefaultCPUAllocator|std::bad_alloc|HOST_ALLOCATION_FAILED")
_ON_THE_GPU = re.compile(r"(CUDA|HIP)\b.*out of memory|_OUT_OF_MEMORY|_ALLOC(ATION)?_FAILED")
_PROBABLY_ON_THE_GPU = re.compile(
    r"CU(BLAS|DNN)_STATUS_NOT_INITIALIZED|Unable to find a valid cuDNN algorithm"
)
_GPU_ADVICE = 'Lower workers or train.batch-size, or set device to "cpu".'


def memory_problem(error: BaseException | None) -> str | None:
    """If an error, or one that caused it, is a lack of memory, say so and give the way out."""
    if error is None:
        return None
    # Only these types, since any other error's text may quote a user's data.
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, MemoryError) or _ON_THE_CPU.search(text):
        return "the machine ran out of memory. Lower workers or train.batch-size."
    if type(error).__name__ == "OutOfMemoryError" or _ON_THE_GPU.search(text):
        return f"the GPU ran out of memory. {_GPU_ADVICE}"
    if found := _PROBABLY_ON_THE_GPU.search(text):
        return f"the GPU probably ran out of memory ({found[0]}). {_GPU_ADVICE}"
    return memory_problem(error.__cause__)
