# GPUs and state folders together: `make kubernetes GPU=1 STATE=1`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes-gpu
components:
  - ../kubernetes-state/volume
