apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - secret.yaml
  - service.yaml
  - statefulset.yaml
  - networkpolicy.yaml
images:
  # Set newName to where you pushed the image. Give each build a new tag, or pods keep the old.
  - name: teletensor-worker
    newTag: 0.1.0
