{{- $ingress := .Values.ingress }}
{{- if $ingress.domain }}
{{- $host := printf "*.%s" $ingress.domain }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "aenv.name" . }}
  labels: {{- include "aenv.labels" (list . "gateway") | nindent 4 }}
  annotations: {{ toJson $ingress.annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote $host }}]
      {{- with $ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    # It covers api.DOMAIN too.
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "aenv.name" . }}
                port: { name: http }
{{- else if values $ingress | compact }}
{{- fail "the other values of ingress need ingress.domain" }}
{{- end }}
