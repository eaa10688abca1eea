# Each pod is a grid node with the whole pipeline and an embedded basket store.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tallygrid
spec:
  serviceName: nodes
  replicas: 3
  ordinals: {start: 1}
  # No node is ready until a majority runs, so starting them in order would never end.
  podManagementPolicy: Parallel
  # One pod at a time, with a while for each to catch up before the next goes.
  updateStrategy: {type: RollingUpdate}
  minReadySeconds: 30
  selector:
    matchLabels: {app.kubernetes.io/name: tallygrid}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tallygrid}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: tallygrid}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tallygrid}
      containers:
        - name: tallygrid
          image: tallygrid
          # The first three pods found the cluster, and any others join it.
          command:
            - sh
            - -c
            - |
              domain=nodes.$NAMESPACE.svc:7400
              founders=tallygrid-1.$domain,tallygrid-2.$domain,tallygrid-3.$domain
              place="--members=$founders --number=$NUMBER"
              [ "$NUMBER" -le 3 ] || place="--join=$founders --advertise=tallygrid-$NUMBER.$domain"
              exec tallygrid up $place --listen=0.0.0.0:7400 --data=/var/lib/tallygrid --config=/etc/tallygrid/config/config.toml
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: NUMBER
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: TALLYGRID_SECURITY, value: /etc/tallygrid/security}
          ports:
            - {name: https, containerPort: 7400}
          # Ready means that every group has a quorum. Losing that takes a pod out of the service, and no more.
          readinessProbe:
            exec:
              command: [tallygrid, status, --addr=localhost:7400]
            periodSeconds: 5
            timeoutSeconds: 5
          # Only whether the port is open. Killing the nodes that are left would make a lost quorum worse.
          livenessProbe:
            tcpSocket: {port: https}
            periodSeconds: 10
            failureThreshold: 6
          # No CPU limit: a throttled node misses heartbeats.
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/tallygrid}
            - {name: config, mountPath: /etc/tallygrid/config, readOnly: true}
            - {name: security, mountPath: /etc/tallygrid/security, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: tallygrid-config}
        - name: security
          secret: {secretName: tallygrid-security, defaultMode: 0440}
        - name: scratch
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
