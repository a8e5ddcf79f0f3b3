#!/bin/bash
# One run over every GPU of the job, which saves before the time limit and then queues itself again:
#     sbatch slurm.sh -c config.json --run-id pretraining
# Options before the script's name replace these, as in: sbatch --nodes=1 --time=4:00:00 slurm.sh ...
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

if [[ " $* " != *" --run-id"* ]]; then
    echo "Give --run-id NAME, by which the job finds its run again once it is requeued." >&2
    exit 2
fi

# Some versions of srun do not inherit --cpus-per-task.
export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit "${PYTHON:-python}" train.py "$@"
status=$?

# 138 is 128 + SIGUSR1: the run has saved, and is not finished.
if [[ $status == 138 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
