apiVersion: v1
kind: Namespace
metadata:
  name: tallygrid
  labels:
    pod-security.kubernetes.io/enforce: restricted
