# A KubeRay RayJob for batch.py. It has not been run on Kubernetes.
#
#   docker build -t registry.example.com/travel:1 .
#   kubectl create secret generic travel --from-literal=OPENAI_API_KEY=... --from-literal=DATABASE_URL=postgresql://...
#   kubectl apply -f rayjob.yaml
#
# The image needs Python, ray[default], teamtape[postgres], and this folder at /app.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: travel
spec:
  # With a fixed name, a retry finishes the batch and repeats nothing.
  entrypoint: python /app/batch.py --runs 1000 --name travel-1
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    # Ray 2.61 does not start without a token. KubeRay 1.6 or newer makes one, and needs the version for that.
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Keeps team and member actors off the head.
      template:
        spec:
          containers:
            - name: head
              image: registry.example.com/travel:1
              # Only the driver needs the secrets, and it runs here. Never put them in runtimeEnvYAML.
              envFrom:
                - secretRef:
                    name: travel
              resources:
                limits: { cpu: "2", memory: 4Gi }
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: registry.example.com/travel:1
                resources:
                  limits: { cpu: "4", memory: 4Gi }
