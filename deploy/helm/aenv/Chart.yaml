apiVersion: v2
name: aenv
description: Self-hosted microVM sandboxes that pause, resume and fork
type: application
version: 0.1.0
appVersion: 0.1.0
