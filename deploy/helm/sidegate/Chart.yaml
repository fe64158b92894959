apiVersion: v2
name: sidegate
description: Sidegate's control planes. Sidecars go in the pods of your apps.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
