# The manifests of ../kubernetes, with a state folder for each worker: `make kubernetes STATE=1`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
components:
  - volume
