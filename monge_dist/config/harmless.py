"""What in a site profile is known to hold no secret. All else is kept out of scripts, logs and messages."""

import re

_NAMES = re.compile(
    r"(OMP|MKL|OPENBLAS|NUMEXPR)_NUM_THREADS|OMP_(PLACES|PROC_BIND)"
    r"|NCCL_(DEBUG|DEBUG_SUBSYS|ALGO|PROTO|NET|NET_GDR_LEVEL|CROSS_NIC|SOCKET_FAMILY|P2P_LEVEL|(P2P|SHM|IB)_DISABLE)"
    r"|NCCL_IB_(HCA|GID_INDEX|TIMEOUT)|(NCCL|GLOO)_SOCKET_IFNAME|FI_PROVIDER|UCX_(TLS|NET_DEVICES)"
    r"|CUDA_(HOME|VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING)|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|TORCH_(HOME|NCCL_ASYNC_ERROR_HANDLING)|(TORCHINDUCTOR|TRITON)_CACHE_DIR|XDG_CACHE_HOME"
    r"|HF_(HOME|HUB_CACHE|HUB_OFFLINE)|AWS_(PROFILE|REGION|DEFAULT_REGION)"
    r"|(LD_LIBRARY_|PYTHON)?PATH|TMPDIR|LANG|LC_ALL|TZ"
)
_SETTING = re.compile(r"[\w./~:,=^+${}-]*", re.ASCII)
_WORD = r"[\w./~+${}-]+"
_COMMAND = re.compile(
    rf"(source|\.|cd|umask|(conda|mamba|micromamba) activate) {_WORD}|(module|ulimit|unset)( {_WORD})+", re.ASCII
)
_OPTION = re.compile(r"-\w|--[a-z-]+", re.ASCII)


def is_harmless_variable(name: str, value: str) -> bool:
    return bool(_NAMES.fullmatch(name) and _SETTING.fullmatch(value))


def is_harmless_line(line: str) -> bool:
    """Of bash."""
    name, _, value = line.removeprefix("export ").partition("=")
    return bool(_COMMAND.fullmatch(line)) or is_harmless_variable(name, value)


def is_harmless_option(word: str) -> bool:
    """Of a container's runtime. Only an option's bare name is."""
    return bool(_OPTION.fullmatch(word))
