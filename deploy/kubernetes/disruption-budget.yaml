# Every shard has three replicas, so one node can be away, however many there are.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tallygrid
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tallygrid}
