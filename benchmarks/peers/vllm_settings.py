"""The ways of running vLLM on a CPU that differ in speed. Which wins depends on the machine, so each is timed."""

from dataclasses import dataclass
from pathlib import Path

from peers import environments, processes

# Left to itself vLLM finds its address by routing to a public one, and reports usage.
LOOPBACK_ONLY = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
KV_CACHE_GIB = 2  # no case needs more than 1.3, and every setting stays loaded


@dataclass(frozen=True)
class Setting:
    environment: environments.Environment = environments.VLLM
    one_process: bool = True  # no scheduler process to compete with the worker's threads
    eager: bool = False  # no torch.compile
    dtype: str = "bfloat16"

    def variables(self) -> dict[str, str]:
        folder, cores, allocator = self.environment.folder, processes.cores(), processes.allocator_variables()
        intel_openmp = map(str, folder.glob("lib/libiomp5.so"))  # on x86 only
        return {
            **LOOPBACK_ONLY,
            **allocator,
            "LD_PRELOAD": " ".join([*allocator.get("LD_PRELOAD", "").split(), *intel_openmp]),
            **({"OMP_NUM_THREADS": str(len(cores))} if self.one_process else {}),  # a worker process sets its own
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),  # the default keeps one core back
            "VLLM_CPU_KVCACHE_SPACE": str(KV_CACHE_GIB),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0" if self.one_process else "1",
            "VLLM_CACHE_ROOT": str(folder / "cache"),
        }


def zentorch_applies() -> bool:
    cpu = Path("/proc/cpuinfo").read_text()
    return "AuthenticAMD" in cpu and "avx512" in cpu


SETTINGS = {"multi-process": Setting(one_process=False), "one-process": Setting(), "eager": Setting(eager=True)}
if not processes.multiplies_bf16():
    SETTINGS["float32"] = Setting(dtype="float32")
if zentorch_applies():
    SETTINGS["zentorch"] = Setting(environments.VLLM_ZEN)
