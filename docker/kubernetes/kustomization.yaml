apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - secret.yaml
  - service.yaml
  - statefulset.yaml
  - networkpolicy.yaml
images:
  # Set newName to where you pushed the image.
  - name: teletensor-worker
    newTag: latest
