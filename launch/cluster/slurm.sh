#!/usr/bin/env bash
# NOT RUN: this script has never been submitted to Slurm.
#
# Starts a Ray cluster on the allocation and runs job.toml on it. Any arguments go to the launch command.
# Submit it from the checkout's root, in an environment that has this package and that every node can see:
#   sbatch launch/cluster/slurm.sh
#SBATCH --job-name=orchestrator
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=2
#SBATCH --time=00:30:00
set -euo pipefail

# The token keeps the other users of these machines out of the cluster.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
port=$((20000 + SLURM_JOB_ID % 10000))
address="$SLURMD_NODENAME:$port"
node=(--block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$SLURM_GPUS_ON_NODE")
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT

# The head runs here, beside the controller.
ray start --head --port="$port" --include-dashboard=false --temp-dir="/tmp/ray-$SLURM_JOB_ID" "${node[@]}" &
timeout 120 bash -c 'until ray health-check --address="$0" 2>/dev/null; do sleep 1; done' "$address"
if ((SLURM_JOB_NUM_NODES > 1)); then
  others=$((SLURM_JOB_NUM_NODES - 1))
  srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    ray start --address="$address" "${node[@]}" &
fi

# The launch waits for the nodes that are still joining.
python -m orchestrator.launch --config launch/cluster/job.toml --ray-address "$address" --device cuda "$@"
