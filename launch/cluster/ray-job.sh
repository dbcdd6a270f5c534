#!/usr/bin/env bash
# Submits job.toml as a Ray job. Any arguments go to the launch command, and override the recipe.
#   RAY_API_SERVER_ADDRESS=http://HEAD:8265 launch/cluster/ray-job.sh -dp 4
# This checkout's two packages travel with the job, so the nodes need only their dependencies and ray[default].
set -euo pipefail
cd "$(dirname "$0")/../.."
exec ray job submit --working-dir launch/cluster \
  --runtime-env-json '{"py_modules": ["orchestrator", "workers/orchestrator_workers"]}' \
  -- python -m orchestrator.launch --config job.toml "$@"
