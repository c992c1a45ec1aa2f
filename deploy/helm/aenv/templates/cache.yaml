{{- $name := printf "%s-cache" (include "aenv.name" .) }}
{{- $it := list . "cache" }}
{{- $cache := .Values.cache }}
{{- if $cache.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "aenv.labels" $it | nindent 4 }}
data:
  default.conf.template: {{ .Files.Get "files/cache.conf.template" | toJson }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "aenv.labels" $it | nindent 4 }}
spec:
  selector: {{- include "aenv.selector" $it | nindent 4 }}
  ports:
    - { name: apt, port: 3142 }
    - { name: python, port: 3143 }
    - { name: npm, port: 3144 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "aenv.labels" $it | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "aenv.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "aenv.labels" $it | nindent 8 }}
      annotations:
        checksum/config: {{ .Files.Get "files/cache.conf.template" | sha256sum }}
    spec:
      {{- include "aenv.pod" (list . $cache) | nindent 6 }}
      containers:
        - name: cache
          image: {{ quote $cache.image }}
          env:
            - { name: NGINX_ENTRYPOINT_LOCAL_RESOLVERS, value: "1" }
            - { name: CACHE_SIZE, value: {{ quote $cache.size }} }
            - { name: APT_HOSTS, value: {{ join " " $cache.aptHosts | required "cache.aptHosts must name the hosts of apt's sources" | quote }} }
            {{- range $variable, $key := dict "PYTHON_UPSTREAM" "pythonUpstream" "PYTHON_FILES_UPSTREAM" "pythonFilesUpstream" "NPM_UPSTREAM" "npmUpstream" }}
            - { name: {{ $variable }}, value: {{ get $cache $key | required (printf "cache.%s must be a URL" $key) | trimSuffix "/" | quote }} }
            {{- end }}
          readinessProbe:
            tcpSocket: { port: 3142 }
          {{- include "aenv.unprivileged" . | nindent 10 }}
          resources: {{ toJson $cache.resources }}
          volumeMounts:
            - { name: template, mountPath: /etc/nginx/templates }
            - { name: config, mountPath: /etc/nginx/conf.d }
            - { name: run, mountPath: /run }
            - { name: packages, mountPath: /var/cache/nginx }
      volumes:
        - { name: template, configMap: { name: {{ $name }} } }
        - { name: config, emptyDir: {} }
        - { name: run, emptyDir: {} }
        - { name: packages, emptyDir: {} }
{{- end }}
