apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: qwen}
spec:
  replicatedJobs:
    - name: slice
      replicas: 2
      template:
        spec:
          parallelism: 16
          completions: 16
          template:
            spec:
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
                cloud.google.com/gke-tpu-topology: 8x8
              containers:
                - name: trainer
                  image: my-image
                  resources:
                    limits: {google.com/tpu: 4}
                  env:
                    - {name: BATCH, value: "2"}
                  command: [bash, -c]
                  args:
                    - |
                      python3 -m maxtext.trainers.pre_train.train \
                        model_name=qwen3-14b \
                        per_device_batch_size=$BATCH \
                        max_target_length=4096
