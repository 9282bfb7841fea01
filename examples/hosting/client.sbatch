#!/bin/bash
# A fedgant client as a Slurm job that requeues itself before its time limit.
# Its arguments are those of `fedgant join`. docs/services.md has the steps.
#SBATCH --job-name=fedgant
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# In the background, since bash runs a trap only while it is in `wait`.
fedgant join --wait 1h "$@" &
client=$!
trap 'scontrol requeue "$SLURM_JOB_ID"; wait "$client"; exit' USR1
wait "$client"
