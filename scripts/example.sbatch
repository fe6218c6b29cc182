#!/bin/bash
# A plain Slurm script to adapt: sbatch scripts/example.sbatch RUN_DIR [KEY=VALUE ...]
# It saves before the time limit and requeues itself. `llmtrain submit` also retries after a crash.
#SBATCH --job-name=llmtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

run_dir=${1:?Give the run folder, on a filesystem that all nodes share.}
shift
# source .venv/bin/activate

# Only this shell gets the warning. The workers watch for the file, save, and exit with status 0.
trap 'touch "$run_dir/pause"' USR1
address=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')

# srun goes in the background, because bash runs no trap while it waits for a foreground command.
# shellcheck disable=SC2016
srun --cpu-bind=none --kill-on-bad-exit=1 bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
    --master-addr="$address" --master-port=$((20000 + SLURM_JOB_ID % 10000)) \
    -m llmtrain train "run.dir=$run_dir" "$@" &
while kill -0 $! 2>/dev/null; do wait $!; done
wait $! || exit

if [[ -e $run_dir/pause && ! -e $run_dir/done && ! -e $run_dir/stop ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
