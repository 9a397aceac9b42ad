# The image of the operator, the router, gateways and CPU workers. Build it from the Dockerfile.
image:
  repository: localhost/shardwright
  # If empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent
  # The architectures that this image and gpuImages are built for, such as [amd64, arm64]. Nodes of any other get no
  # workers or gateways.
  # If empty, it is the one that the operator runs on.
  architectures: []

# The images of GPU workers, as full references such as registry.example/shardwright:0.1.0-cuda. Build them from the same
# commit as the image above. If one is empty, those workers run the image above, and compute on the CPU unless that image
# was itself built for their GPU.
gpuImages:
  # The image for NVIDIA GPUs.
  cuda: ""
  # The image for AMD and Intel GPUs.
  vulkan: ""

# The cache in which workers keep the weights that they download. A change replaces all workers.
cache:
  enabled: true
  # The maximum size of each cache, which is also the size of each claim.
  size: 100Gi
  # The class of the claims. If empty, it is the cluster's default StorageClass.
  storageClassName: ""
  # A pod volume without its name, such as {hostPath: {path: /var/cache/shardwright}}. See docs/installing.md.
  # If empty, each model gets a claim on each node that it uses, or an emptyDir where no claim can be had.
  volume: {}

# Secrets for pulling the images, such as [{name: registry}]. Each must also exist in every InferenceCluster's namespace.
imagePullSecrets: []

# The router, which serves all models at one address. See docs/router.md.
router:
  enabled: true
  replicas: 2
  resources:
    requests:
      cpu: 50m
      memory: 128Mi
    limits:
      memory: 512Mi
  # If one of these three is empty, the operator's is used. Of the operator's affinity, that is only nodeAffinity.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # The origins of web pages that may call the router from a browser, such as https://chat.example.com.
  allowedOrigins: []
  service:
    # One of ClusterIP, NodePort and LoadBalancer.
    type: ClusterIP
    annotations: {}
  ingress:
    enabled: false
    # If empty, the cluster's default IngressClass is used.
    className: ""
    host: ""
    # A TLS Secret for that host, in the release's namespace. If empty, the Ingress has no TLS.
    tlsSecretName: ""
    # These win over the chart's own, which suit nginx to long streams and large requests.
    annotations: {}
  # This needs the Gateway API's CRDs, version 1.2 or later.
  httpRoute:
    enabled: false
    # For TLS, name an HTTPS listener, as in [{name: public, namespace: gateways, sectionName: https}].
    parentRefs: []
    hostnames: []
    annotations: {}
    # The limit on a whole answer, where 0s is none. If empty, the Gateway's own applies, which may be as short as 15 s.
    timeout: 0s

# The URL of a Hugging Face Hub mirror for all models. If empty, the Hub itself is used.
hfEndpoint: ""

# The log settings of the operator, the router, gateways and workers. A change replaces all their pods.
logs:
  # Either text or json.
  format: text
  # One of debug, info, warning and error.
  level: info

# See docs/operating.md. Set each `labels` to the labels that your Prometheus or Grafana selects by.
monitoring:
  # podMonitors and rules need the Prometheus Operator's CRDs.
  podMonitors:
    enabled: false
    # The scrape interval, such as 15s. If empty, Prometheus uses its own.
    interval: ""
    labels: {}
  rules:
    enabled: false
    labels: {}
  # A ConfigMap with the dashboard, for Grafana's sidecar to load.
  dashboard:
    enabled: false
    # If empty, the release's namespace is used.
    namespace: ""
    # If empty, {grafana_dashboard: "1"} is used.
    labels: {}

# The namespaces whose InferenceClusters the operator manages. They must already exist. Outside them, the operator may only
# read Nodes. If empty, it manages all namespaces.
namespaces: []

# What an InferenceCluster may ask for. See docs/installing.md. An empty list allows nothing.
policy:
  # The allowed prefixes of a model's or a draft's source, such as hf://my-org, https://models.example/approved or pvc://.
  sources: ["*"]
  # The allowed prefixes of images in models' pods, such as registry.example/ai. This covers images that a webhook adds.
  images: ["*"]
  # The rest are patterns of names or keys. "*" alone does not allow the dangerous ones, such as LD_PRELOAD.
  env: ["*"]
  secrets: ["*"]
  configMaps: ["*"]
  runtimeClasses: ["*"]
  priorityClasses: ["*"]
  tolerations: ["*"]
  labels: ["*"]
  annotations: ["*"]
  # Which of NodePort and LoadBalancer a model's Service may be, and which if the model has no API keys.
  serviceTypes: ["*"]
  serviceTypesWithoutKeys: ["*"]
  serviceAnnotations: ["*"]

rbac:
  # Lets the roles view, edit and admin read InferenceClusters, whose status names the cluster's nodes.
  aggregateToView: true
  # Lets the roles edit and admin write them. A plan reserves memory against other models, outside any quota.
  aggregateToEdit: false
  # Installs two admission policies, which need Kubernetes 1.30. One confines the operator to its own objects. The other
  # refuses a spec that names a Secret or ConfigMap which its author may not read. Without them, a spec may name only
  # those that policy.secrets and policy.configMaps allow by a pattern other than "*".
  admissionPolicy: true
  # Turns off that check of a spec's author. Whoever may write an InferenceCluster can then read its namespace's Secrets.
  trustAuthors: false

# The ingress NetworkPolicy that the operator creates for each model's pods.
networkPolicy:
  enabled: true
  # The NetworkPolicy peers that may reach the API, beside the router and the model's own namespace, and those that may
  # reach the metrics, beside that namespace. [{namespaceSelector: {}}] admits every pod of the cluster.
  apiFrom: []
  metricsFrom: []
  # The peers that may reach the router, beside the release's namespace and apiFrom. If this is empty and the router has a
  # NodePort, a LoadBalancer, an Ingress or an HTTPRoute, everyone may. Otherwise list that traffic's source here too.
  routerFrom: []

certificates:
  # How long the certificates for mutual TLS are valid. They are renewed after a quarter of this time.
  lifetimeSeconds: 31536000

crd:
  # Whether the chart installs and upgrades the CRD. The CRD stays after an uninstall either way.
  install: true

# The remaining values are for the operator's own pods. One replica is the leader, and the others stand by.
replicas: 2
resources:
  requests:
    cpu: 50m
    memory: 192Mi
nodeSelector: {}
affinity: {}
# Kubernetes would otherwise leave the operator on a dead node for five minutes.
tolerations:
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
