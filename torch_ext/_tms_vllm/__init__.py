"""vLLM runs this in each of its processes, so it imports nothing of tms."""


def register() -> None:
    try:
        from vllm.device_allocator.sleep_mode_backend import SleepModeBackendFactory
    except ModuleNotFoundError:
        return  # This vLLM is older than its sleep-mode back ends, and must still start.
    # vLLM may run a plugin twice in one process.
    if "tms" not in SleepModeBackendFactory._registry:
        SleepModeBackendFactory.register_backend("tms", "tms.vllm", "Backend")
