"""What the executor of MSCCL++ can hold. It checks few of these limits itself."""

VERSION = "at commit 1f5f065 (15 commits after v0.10.0)"

OPS_PER_BLOCK = 64
CHANNELS_PER_BLOCK = 16  # of each type, and as many remote buffers
CHANNELS_PER_OP = 8
RANGES_PER_OP = 10  # sources, and as many destinations
SEMAPHORES_PER_OP = 16
BARRIERS = 16
ROUNDS = 65535  # of a pipeline
THREADS = 1024
PORT_CHANNELS = 1024  # per rank, over all loaded plans
PORT_BUFFERS = 512
BUFFER_BYTES = (1 << 32) - 1  # offsets have 32 bits
MIN_SIZE_BYTES = (1 << 31) - 1  # `min_message_size` is read as a signed 32-bit number
REUSED_SCRATCH_BYTES = 64 << 20
ALIGNMENT_BYTES = 16
SUMMED_TYPES = ("int32", "uint32", "uint8", "float16", "bfloat16", "float32")


def slot_bytes(scratch_chunks: int, alignment: int = ALIGNMENT_BYTES, halves: bool = False) -> int:
    """Each chunk's part of the reused scratch. A longer chunk's windows wrap round within it."""
    return -(-(REUSED_SCRATCH_BYTES >> halves) // (max(scratch_chunks, 1) * alignment)) * alignment
