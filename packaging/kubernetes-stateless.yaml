# An example that has not been run. It needs an image from the Containerfile, and a secret:
#   kubectl create secret generic forebay --from-literal=FOREBAY_KEY="$(openssl rand -base64 32)" \
#     --from-literal=FOREBAY_TOKEN=... --from-literal=POSTGRES_URL=...
#
# Kafka keeps each message until the table has it, and the table keeps the offsets. So a pod and
# its disk may go at any time; docs/nodes.md has the details.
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

    [connections.log]
    type = "kafka"
    brokers = "kafka:9092"

    [connections.db]
    type = "postgres"
    url = { env = "POSTGRES_URL" }

    [consumers.orders]
    from = { address = "log:orders", group = "forebay-orders" }
    mode = "payload"
    ack = "delivered"
    spool = { max_size = "1GiB" }
    dead_letters_to = "log:orders-dead"
    to = ["db:orders"]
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
kind: Deployment
metadata:
  name: forebay
spec:
  replicas: 3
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
        - name: data
          emptyDir: { sizeLimit: 2Gi }
