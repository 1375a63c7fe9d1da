apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: teletensor
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: teletensor-worker-gpu
          resources:
            # CUDA's libraries take a few GiB of the host's memory, outside --max-memory.
            requests: {memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
