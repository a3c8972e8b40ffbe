# Written by synth tune, which replaces it at each run.
# Checks the bundle on real hardware, with nccl-tests on the PATH. Run it in a shell that has not
# sourced env.sh. `#wrong` must be 0 in every log. Then give the logs to `synth tune --measured`.
set -e
mpirun -np 3 -N 3 all_reduce_perf -b 1024 -e 16G -f 2 -g 1 -c 1 -d half > stock-allreduce.log
. /opt/bundle/env.sh
(echo '# synth: this run has the bundle in effect'; mpirun -np 3 -N 3 -x NCCL_MSCCL_ENABLE -x MSCCL_ALGO_DIR all_reduce_perf -b 1024 -e 16G -f 2 -g 1 -c 1 -d half) > tuned-allreduce.log
