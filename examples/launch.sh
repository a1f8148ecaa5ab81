#!/bin/bash
set -euo pipefail
BATCH=${BATCH:-16}

ARGS="model_name=llama3.1-70b \
  per_device_batch_size=$BATCH \
  max_target_length=8192 \
  run_name=llama-$(date +%m%d) \
  base_output_directory=gs://my-bucket/runs"

xpk workload create --cluster my-cluster --workload llama \
  --tpu-type=v5p-128 --num-slices=2 \
  --command "python3 -m maxtext.trainers.pre_train.train $ARGS"
