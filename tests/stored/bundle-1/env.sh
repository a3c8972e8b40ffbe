# Written by synth tune, which replaces it at each run.
# Source it on every node. Its paths are absolute: all nodes need the bundle there.
# NCCL_DEBUG=INFO logs "MSCCL: Setup Kernel finished" when a plan runs.
export NCCL_MSCCL_ENABLE=1
export MSCCL_ALGO_DIR=/opt/bundle/plans
