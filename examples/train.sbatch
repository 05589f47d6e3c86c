#!/bin/bash
# Trains under SLURM, in as many turns as the time limit calls for. Its arguments are those of train.py:
#   sbatch --nodes=2 examples/train.sbatch --config stylegan2_ada data.source=/data/photos run.dir=/shared/runs/photos
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=64
#SBATCH --time=24:00:00 --signal=B:USR1@180 --requeue --open-mode=append

# torchrun's --shutdown-timeout, as a variable because torch 2.11 refuses the flag. Keep it below the 180 s above.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=150
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((20000 + SLURM_JOB_ID % 10000))  # Jobs may share a node.

# On the warning, the ranks finish their step and save.
warned=
trap 'warned=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# Some versions of srun do not inherit --cpus-per-task, and give the task one core.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$head:$port" --rdzv-id "$SLURM_JOB_ID" \
    -m gan_ddp train "$@" &
wait $!  # A trap interrupts this, but not a command in the foreground.
status=$?

if [ -n "$warned" ]; then
    wait
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
