"""Stock NCCL, which loads no plans: only its choice of algorithm and protocol can be tuned."""
