# The manifests of ../kubernetes, with a GPU for each worker. `make kubernetes GPU=1` applies them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
patches:
  - path: statefulset.yaml
images:
  # Set newName to where you pushed the image. Give each build a new tag, or pods keep the old.
  - name: teletensor-worker-gpu
    newTag: 0.1.0
