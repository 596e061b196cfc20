apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - provider.yaml
  - service.yaml
  - metrics.yaml
images:
  - name: chargefed
    newName: registry.example.com/chargefed # Where you pushed the image.
    newTag: 0.1.0
