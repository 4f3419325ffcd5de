# An example that has not been run. It needs an image from the Containerfile, and a secret:
#   kubectl create secret generic forebay --from-file=FOREBAY_KEY=forebay.key \
#     --from-literal=FOREBAY_TOKEN=... --from-literal=AMQP_URL=...
#
# A pod's volume may hold the only copy of a message, hence a StatefulSet. A pod that is stopped
# delivers what it holds first. Before scaling down for good, see that this ends well:
#   kubectl exec forebay-1 -- forebay drain
# and delete that pod's volume claim afterwards. kubernetes-stateless.yaml needs no volume.
apiVersion: v1
kind: ConfigMap
metadata:
  name: forebay
data:
  forebay.toml: |
    data_dir = "/var/lib/forebay/data"

    [server]
    listen = "0.0.0.0:7411"
    token = { env = "FOREBAY_TOKEN" }

    [connections.bus]
    type = "rabbitmq"
    url = { env = "AMQP_URL" }

    [consumers.orders]
    from = "bus:orders"
    to = ["bus:orders-copy"]
---
apiVersion: v1
kind: Service
metadata:
  name: forebay
spec:
  clusterIP: None
  selector: { app: forebay }
  ports:
    - { name: http, port: 7411 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: forebay
spec:
  serviceName: forebay
  replicas: 2
  selector:
    matchLabels: { app: forebay }
  template:
    metadata:
      labels: { app: forebay }
    spec:
      # Otherwise the service's address would arrive as FOREBAY_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: forebay
          image: forebay
          imagePullPolicy: IfNotPresent
          env:
            - { name: FOREBAY_CONFIG, value: /etc/forebay/forebay.toml }
          envFrom:
            - secretRef: { name: forebay }
          ports:
            - { name: http, containerPort: 7411 }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
          volumeMounts:
            - { name: config, mountPath: /etc/forebay, readOnly: true }
            - { name: data, mountPath: /var/lib/forebay }
      volumes:
        - name: config
          configMap: { name: forebay }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          # Above the consumer's spool quota of 10 GiB.
          requests: { storage: 20Gi }
