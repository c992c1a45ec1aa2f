{{- $secret := .Values.secret }}
{{- if not $secret.existing }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "aenv.name" . }}
  labels: {{- include "aenv.labels" (list . "secret") | nindent 4 }}
data:
  database-url: {{ required "give secret.databaseUrl, or secret.existing" $secret.databaseUrl | b64enc | quote }}
  admin-key: {{ required "give secret.adminKey, or secret.existing" $secret.adminKey | b64enc | quote }}
  {{- if or $secret.awsAccessKeyId $secret.awsSecretAccessKey }}
  aws-access-key-id: {{ required "give secret.awsAccessKeyId too" $secret.awsAccessKeyId | b64enc | quote }}
  aws-secret-access-key: {{ required "give secret.awsSecretAccessKey too" $secret.awsSecretAccessKey | b64enc | quote }}
  {{- end }}
{{- else if omit $secret "existing" | values | compact }}
{{- fail "with secret.existing, the other values of secret belong in that Secret" }}
{{- end }}
