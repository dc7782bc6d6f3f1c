# A lender of a memory pool on each node that has the label. docs/guides/lenders.md explains it.
#
#   softub keygen fabric.key
#   kubectl create secret generic softub-key --from-file=fabric.key
#   kubectl label node NODE softub/lend=true
#   kubectl apply -f softub-lender.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: softub-lender
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: softub-lender
  # One node at a time, so that each lender finds others to drain to.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
      maxSurge: 0
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: softub-lender
    spec:
      nodeSelector:
        softub/lend: "true"
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      # The time to move all of its data, and SOFTUB_TIMEOUT (300 s) for what is held up.
      terminationGracePeriodSeconds: 600
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
      containers:
        - name: lender
          # An image of your own, with `pip install 'softub[etcd]'`.
          image: registry.example.com/softub:latest
          # With no shell in between, so that SIGTERM reaches it.
          command: [softub, pool, lend, 64GiB, --foreground]
          args: ["--address=$(HOST_IP):4800", --ready-file=/run/softub/ready]
          env:
            - name: HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            - {name: SOFTUB_POOL_STORE, value: "http://etcd:2379"}
            - {name: SOFTUB_KEY, value: /etc/softub/fabric.key}
          ports:
            - {name: ub, containerPort: 4800, protocol: UDP}
          # There is no liveness probe, since a restart loses what has no other copy.
          readinessProbe:
            exec:
              command: [test, -e, /run/softub/ready]
            periodSeconds: 2
          # What it lends, and 1 GiB for itself.
          resources:
            requests: {cpu: "1", memory: 65Gi}
            limits: {memory: 65Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: key, mountPath: /etc/softub, readOnly: true}
            - {name: run, mountPath: /run/softub}
      volumes:
        - name: key
          # A key file that every user can read is refused.
          secret: {secretName: softub-key, defaultMode: 0440}
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
