# kubectl create secret generic keel --from-literal=api-key="$KEEL_API_KEY"
# kubectl apply -k docker/kubernetes
resources:
  - keel.yaml
  - autoscaling.yaml
images:
  - name: keel
    newName: registry.example.com/keel # the repository that keel:cuda was pushed to
    newTag: cuda
