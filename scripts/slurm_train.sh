#!/usr/bin/env bash
# Train under Slurm with one task for each GPU. From the checkout, with train.py's flags:
#
#     sbatch --nodes 8 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 --time 24:00:00 \
#         scripts/slurm_train.sh --data_config data.json --train_config gpu_configs/initial.json ...
#
# When it is pre-empted, and ten minutes before its time limit, the job saves and returns to the queue. One that
# fails is restarted within its allocation, up to MAX_RESTARTS times (3).
#SBATCH --job-name alphafold-paddle
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal B:USR1@600
set -uo pipefail
python=${PYTHON:-python3}

# In Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task, and a rank would share one core with its workers.
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=${SRUN_CPUS_PER_TASK:-$SLURM_CPUS_PER_TASK}

# Slurm runs a copy of this file, so the package must be installed, or be in the working folder.
((${SLURM_RESTART_COUNT:-0} == 0)) || export ALPHAFOLD_PADDLE_RESTARTED=1
"$python" -m alphafold_paddle supervise --max_restarts "${MAX_RESTARTS:-3}" -- \
    srun --kill-on-bad-exit "$python" -m alphafold_paddle train --resume "$@" &
supervisor=$!
trap 'signalled=1; kill -TERM "$supervisor" 2>/dev/null' USR1 TERM

# A signal ends `wait` early.
signalled=1
while ((signalled)); do
    signalled=0
    wait "$supervisor"
    status=$?
done

# `scancel` stops a job with the same signal, but then it is no longer running.
if ((status == 75)) && [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
