# For clients and the console: any node that is ready.
apiVersion: v1
kind: Service
metadata:
  name: tallygrid
spec:
  selector: {app.kubernetes.io/name: tallygrid}
  ports:
    - {name: https, port: 7400}
---
# A name for each node.
apiVersion: v1
kind: Service
metadata:
  name: nodes
spec:
  clusterIP: None
  # No node is ready without a quorum, and they need each other's addresses to form one.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: tallygrid}
  ports:
    - {name: https, port: 7400}
