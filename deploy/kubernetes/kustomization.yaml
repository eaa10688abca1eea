# docs/deploy.md says how to make the secret `tallygrid-security`, which the pods wait for.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tallygrid
resources: [namespace.yaml, services.yaml, statefulset.yaml, disruption-budget.yaml]
images:
  - {name: tallygrid, newName: tallygrid, newTag: 0.1.0}
# The map's name carries a hash of the file, so a change restarts the pods one by one.
configMapGenerator:
  - {name: tallygrid-config, files: [config.toml]}
